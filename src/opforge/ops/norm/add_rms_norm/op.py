from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("out", "summed"))
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """rms_norm(x + residual, weight, ...) and x + residual, in one pass over [..., hidden]."""
    require(x.ndim > 0, "x must be [..., hidden]")
    require(residual.shape == x.shape, "residual must have the shape of x")
    require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like(), x.like()


@add_rms_norm.backward("x", "residual", "weight")
def gradients(
    ops: Any, grad_out: Any, grad_summed: Any, summed: Any, weight: Any, eps: float, offset: float
) -> Any:
    grad_x, grad_weight = ops.add_rms_norm_backward(
        grad_out, grad_summed, summed, weight, eps, offset
    )
    return grad_x, grad_x, grad_weight


def _case(*shape: int, std: float = 1.0) -> dict[str, Any]:
    rows = normal(*shape, std=std)
    return {"x": rows, "residual": rows, "weight": normal(shape[-1])}


@add_rms_norm.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (33, 127), (2, 19, 128), (2, 20488), (0, 8), (3, 0)]:
        yield _case(*shape)
    yield _case(6, 96, std=0.1) | {"eps": 0.5}
    yield _case(5, 136) | {"offset": 1.0, "round_first": False}


@add_rms_norm.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    for tokens in (1024, 1) if device == "cpu" else (16384, 128, 1):
        yield _case(tokens, 4096)
