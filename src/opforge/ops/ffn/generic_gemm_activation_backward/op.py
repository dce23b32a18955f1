from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, backward_of="generic_gemm")
def generic_gemm_activation_backward(dy: Tensor, x: Tensor, activation: str) -> Tensor:
    """The gradient of x in generic_gemm's activation(x), given dy, the gradient of its output."""
    require(activation in ("relu", "gelu"), 'activation must be "relu" or "gelu"')
    require(dy.shape == x.shape, "dy must have the shape of x")
    return x.like()


@generic_gemm_activation_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape, activation in [((9, 232), "gelu"), ((7,), "gelu"), ((5, 8), "relu"), ((0,), "relu")]:
        yield {"dy": normal(*shape), "x": normal(*shape, std=3), "activation": activation}
