from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, int64, integers, normal, operator, require


@operator(dtypes=FLOATS, outputs="grad_logits")
def moe_topk_backward(
    dy: Tensor,
    logits: Tensor,
    expert_ids: Annotated[Tensor, int64],
    normalize: bool,
    scoring: str = "softmax",
    scale: float = 1.0,
) -> Tensor:
    """The gradient of moe_topk's logits, given dy, the gradient of its weights."""
    require((logits.ndim > 0) & (dy.ndim > 0), "logits must be [..., experts] and dy [..., k]")
    require(dy.shape[:-1] == logits.shape[:-1], "dy must have a row for each row of logits")
    require(expert_ids.shape == dy.shape, "expert_ids must have the shape of dy")
    require((dy.shape[-1] >= 1) & (logits.shape[-1] >= 1), "needs an expert and a choice")
    require(scoring in ("softmax", "sigmoid"), 'scoring must be "softmax" or "sigmoid"')
    return logits.like()


def case(tokens: int, experts: int, k: int, **others: Any) -> dict[str, Any]:
    return {
        "dy": normal(tokens, k),
        "logits": normal(tokens, experts),
        "expert_ids": integers(tokens, k, high=experts),
    } | others


@moe_topk_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for normalize in (True, False):
        yield case(19, 40, 3, normalize=normalize)
        yield case(19, 40, 3, normalize=normalize, scoring="sigmoid", scale=2.5)
    yield case(2, 4200, 530, normalize=False, scale=0.5)
