from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, float32, float64, int32, int64, operator

from ..contract import backward_cases, check_terms, gradients


@operator(dtypes=FLOATS, outputs=("grad_hidden", "grad_weight"))
def linear_cross_entropy_backward(
    dloss: Annotated[Tensor, float32, float64],
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    normaliser: Annotated[Tensor, float32, float64],
    ignore_index: int,
    reduction: str,
    frozen_weight: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    precomputed: str = "none",
) -> tuple[Tensor, Tensor]:
    """The gradients of linear_cross_entropy, given its loss's and each token's logsumexp.

    With frozen_weight, grad_weight has no rows. `precomputed` is the forward call's `precompute`,
    whose gradients are in `normaliser` too, and are only scaled.
    """
    call = dloss, hidden, weight, target, normaliser, reduction, frozen_weight
    outputs = gradients(*call, bias, precomputed)
    check_terms(weight, bias, soft_cap, label_smoothing)
    return outputs


@linear_cross_entropy_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    yield from backward_cases()
