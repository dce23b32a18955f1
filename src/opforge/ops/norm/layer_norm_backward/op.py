from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_x", "grad_weight", "grad_bias"), backward_of="layer_norm")
def layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of layer_norm, given dy, the gradient of its output. No weight means ones."""
    require(x.ndim > 0, "x must be [..., hidden]")
    require(dy.shape == x.shape, "dy must have the shape of x")
    if weight is not None:
        require(weight.shape == x.shape[-1:], "weight must be [hidden]")
    return x.like(), x.like(x.shape[-1:]), x.like(x.shape[-1:])


@layer_norm_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (531, 72), (60, 1024), (3, 20488), (0, 8)]:
        yield {"dy": normal(*shape), "x": normal(*shape), "weight": normal(shape[-1]), "eps": 1e-5}
    yield {"dy": normal(5, 136), "x": normal(5, 136, mean=100), "weight": None, "eps": 0.5}
