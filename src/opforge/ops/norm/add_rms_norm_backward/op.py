from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_x", "grad_weight"), backward_of="add_rms_norm")
def add_rms_norm_backward(
    dy: Tensor, dx: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The gradients of add_rms_norm, given its sum as x, and dy and dx for its two outputs."""
    require(x.ndim > 0, "x must be [..., hidden]")
    require(dy.shape == x.shape, "dy must have the shape of x")
    require(dx.shape == x.shape, "dx must have the shape of x")
    require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like(), weight.like()


@add_rms_norm_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (301, 264), (2, 20488), (0, 8)]:
        rows = normal(*shape)
        yield {"dy": rows, "dx": rows, "x": rows, "weight": normal(shape[-1]), "eps": 1e-6}
    rows = normal(5, 136)
    yield {"dy": rows, "dx": rows, "x": rows, "weight": normal(136), "eps": 0.5, "offset": 1.0}
