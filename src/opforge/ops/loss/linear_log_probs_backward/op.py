from collections.abc import Iterator
from typing import Annotated, Any

from opforge import (
    FLOATS,
    Tensor,
    float32,
    float64,
    int32,
    int64,
    normal,
    operator,
    require,
    uniform,
)

from ..contract import case, check_terms, gradients


@operator(dtypes=FLOATS, outputs=("grad_hidden", "grad_weight", "grad_bias"))
def linear_log_probs_backward(
    grad_log_probs: Annotated[Tensor, float32, float64],
    grad_entropy: Annotated[Tensor, float32, float64],
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    normaliser: Annotated[Tensor, float32, float64],
    entropy: Annotated[Tensor, float32, float64],
    ignore_index: int,
    frozen_weight: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of linear_log_probs, where the entropy has one too.

    With frozen_weight, grad_weight has no rows.
    """
    call = grad_log_probs, hidden, weight, target, normaliser
    outputs = gradients(*call, "none", frozen_weight, bias, "none")
    check_terms(weight, bias, soft_cap, 0.0)
    for each in (entropy, grad_entropy):
        require(each.shape == target.shape, "the entropy and its gradient must have target's shape")
    return *outputs, None if bias is None else bias.like()


def _case(tokens: tuple[int, ...], width: int, classes: int, **others: Any) -> dict[str, Any]:
    call = case(tokens, width, classes, _gradients=[], **others)
    del call["reduction"]
    upstream = {"grad_log_probs": normal(*tokens), "grad_entropy": normal(*tokens)}
    return call | upstream | {"normaliser": normal(*tokens, mean=8), "entropy": uniform(*tokens)}


@linear_log_probs_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((2, 9), 24, 7, ignore_index=3)
    yield _case((3,), 8, 8203, frozen_weight=True)
    yield _case((5,), 8, 33, bias=normal(33), scale=0.75, soft_cap=2.0)
