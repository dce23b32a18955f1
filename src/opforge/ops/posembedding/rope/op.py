from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..rope_contract import case, check, sample_cases


@operator(dtypes=FLOATS, outputs=("q_out", "k_out"))
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    unsqueeze_dim: int = 1,
    partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k [B, heads, S, D] by tables [S, D], [1, S, D] or [B, S, D].

    Column i pairs with i + D/2, or with its neighbour if interleaved. As in transformers,
    unsqueeze_dim=2 takes and gives [B, S, heads, D]. If partial, the tables may be R < D wide:
    the first R columns rotate as if they were all, and the rest pass through.
    """
    check(q, k, cos, sin, unsqueeze_dim, partial)
    return q.like(), k.like()


@rope.backward("q", "k")
def gradients(
    ops: Any,
    grad_q_out: Any,
    grad_k_out: Any,
    cos: Any,
    sin: Any,
    interleaved: bool,
    unsqueeze_dim: int,
    partial: bool,
) -> Any:
    return ops.rope_backward(grad_q_out, grad_k_out, cos, sin, interleaved, unsqueeze_dim, partial)


@rope.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases()


@rope.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    batch, length = (1, 1024) if device == "cpu" else (4, 4096)
    for each in (
        case(batch, (32, 8), (1, length, 128)),
        case(batch, (32, 8), (1, length, 128), unsqueeze_dim=2),
        case(batch, (32, 8), (1, length, 64), unsqueeze_dim=2, passed=64),
        case(1, (32, 8), (1, 128, 128), unsqueeze_dim=2),
        case(1, (32, 8), (1, 1, 128)),
    ):
        yield each | {"_gradients": ["q", "k"]}
