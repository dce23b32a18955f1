from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, bool_, int32, int64, normal, operator, require

from ..contract import case, check, check_terms, loss_gradients


@operator(
    dtypes=FLOATS,
    outputs=("log_probs", "entropy", "correct", "normaliser"),
    saved=("normaliser",),
    autocast="lower",
)
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Annotated[Tensor, int64, int32],
    ignore_index: int = -100,
    reduction: str = "none",
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    with_entropy: bool = False,
    with_accuracy: bool = False,
    precompute: str = "none",
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """Each target's log-probability, in float32, without holding all the logits.

    The logits and the reduction are as in linear_cross_entropy. It also gives, if asked, each
    token's entropy and whether its target is the argmax. Ignored tokens give zeros. With a
    reduction, the entropy is a metric and has no gradient.
    """
    log_probs, saved = check(hidden, weight, target, reduction, bias, precompute)
    check_terms(weight, bias, soft_cap, 0.0)
    require(
        precompute == "none" or not (with_entropy and reduction == "none"),
        "the entropy's gradient cannot be precomputed",
    )
    entropy = target.like(dtype=saved.dtype) if with_entropy else None
    return log_probs, entropy, target.like(dtype=bool_) if with_accuracy else None, saved


@linear_log_probs.backward("hidden", "weight", "bias")
def gradients(
    ops: Any,
    needs: frozenset[str],
    grad_log_probs: Any,
    grad_entropy: Any,
    hidden: Any,
    weight: Any,
    target: Any,
    entropy: Any,
    normaliser: Any,
    ignore_index: int,
    reduction: str,
    bias: Any,
    scale: float,
    soft_cap: float | None,
    with_entropy: bool,
    precompute: str,
) -> Any:
    call = hidden, weight, target, normaliser
    if with_entropy and reduction == "none":
        options = ignore_index, "weight" not in needs, bias, scale, soft_cap
        return ops.linear_log_probs_backward(grad_log_probs, grad_entropy, *call, entropy, *options)
    dloss, terms = -grad_log_probs, (scale, soft_cap, 0.0, 0.0)
    return loss_gradients(
        ops, needs, dloss, *call, ignore_index, reduction, bias, terms, precompute
    )


@linear_log_probs.check("correct")
def is_right_but_for_near_ties(
    got: Any, expected: Any, hidden: Any, weight: Any, bias: Any, scale: float, soft_cap: Any
) -> Any:
    from ..plain import has_near_tie

    return (got == expected) | has_near_tie(hidden, weight, bias, scale, soft_cap)


@linear_log_probs.samples
def samples() -> Iterator[dict[str, Any]]:
    both = {"with_entropy": True, "with_accuracy": True}
    yield case((2, 9), 24, 7, reduction="none", ignore_index=3, **both)
    yield case((3,), 8, 8203, reduction="none")
    yield case((5,), 8, 33, reduction="none", bias=normal(33), scale=0.75, soft_cap=2.0, **both)
    yield case((0,), 8, 5, reduction="none", **both)
    yield case((6,), 16, 48, reduction="sum", precompute="all", **both)


@linear_log_probs.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    tokens, width, classes = (256, 128, 32000) if device == "cpu" else (8192, 2048, 128256)
    yield case((tokens,), width, classes, reduction="none", with_entropy=True, with_accuracy=True)
