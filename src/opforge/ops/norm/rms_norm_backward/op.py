from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_x", "grad_weight"), backward_of="rms_norm")
def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The gradients of rms_norm(x, weight, eps, offset), given dy, the gradient of its output."""
    require(x.ndim > 0, "x must be [..., hidden]")
    require(dy.shape == x.shape, "dy must have the shape of x")
    require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like(), weight.like()


@rms_norm_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (1031, 72), (700, 1024), (3, 20488), (0, 8)]:
        yield {"dy": normal(*shape), "x": normal(*shape), "weight": normal(shape[-1]), "eps": 1e-6}
    rows = normal(5, 136)
    yield {"dy": rows, "x": rows, "weight": normal(136), "eps": 0.5, "offset": 1.0}
