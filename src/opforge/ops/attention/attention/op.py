from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..dense import case, check, sample_cases


@operator(dtypes=FLOATS, outputs=("out", "logsumexp"), saved="logsumexp", autocast="lower")
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """softmax(q @ k.T * scale) @ v, for q [B, H, S, D] and k and v [B, kv_heads, keys, D].

    Consecutive heads of q share one of k and v. If causal, query i sees keys 0 to i. The scale is
    1 / sqrt(D) unless given.
    """
    logsumexp = check(q, k, v)
    return q.like(), logsumexp


@attention.backward("q", "k", "v")
def gradients(
    ops: Any, grad: Any, q: Any, k: Any, v: Any, out: Any, logsumexp: Any, causal: bool, scale: Any
) -> Any:
    return ops.attention_backward(grad, q, k, v, out, logsumexp, causal, scale)


@attention.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases()


@attention.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    sizes = (1, 8, 2, 512, 512, 64) if device == "cpu" else (4, 32, 8, 2048, 2048, 128)
    yield case(*sizes) | {"causal": True}
