from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, float32, float64, int32, int64, operator, require

from ..contract import backward_cases, check_terms, gradients


@operator(
    dtypes=FLOATS,
    outputs=("grad_hidden", "grad_weight", "grad_bias"),
    backward_of="linear_cross_entropy",
)
def linear_cross_entropy_bias_backward(
    dloss: Annotated[Tensor, float32, float64],
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    normaliser: Annotated[Tensor, float32, float64],
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
    bias: Tensor,
    scale: float = 1.0,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    precomputed: str = "none",
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of linear_cross_entropy_backward, and the gradient of the bias too."""
    call = dloss, hidden, weight, target, normaliser, reduction, frozen_weight
    outputs = gradients(*call, bias, precomputed)
    check_terms(weight, bias, soft_cap, label_smoothing)
    require(precomputed != "hidden", "the bias's gradient was not precomputed")
    return *outputs, bias.like()


@linear_cross_entropy_bias_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for each in backward_cases():
        if "bias" in each:
            yield each | {"frozen_weight": False}
            yield each | {"frozen_weight": True}
