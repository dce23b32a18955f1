from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, float32, float64, int32, int64, normal, operator, require

from ..cross_entropy_contract import check, sample_cases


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
) -> tuple[Tensor, Tensor]:
    """The gradients of linear_cross_entropy, given its loss's and each token's logsumexp.

    With frozen_weight, grad_weight has no rows.
    """
    loss, _ = check(hidden, weight, target, reduction)
    require(dloss.shape == loss.shape, "dloss must have the shape of the loss")
    require(normaliser.shape == target.shape, "normaliser must have the shape of target")
    return hidden.like(), weight.like((0, weight.shape[1]) if frozen_weight else None)


@linear_cross_entropy_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for each in sample_cases():
        tokens = each["hidden"].shape[:-1]
        dloss = normal(*tokens) if each["reduction"] == "none" else normal()
        yield each | {"dloss": dloss, "normaliser": normal(*tokens, mean=8), "_gradients": []}
