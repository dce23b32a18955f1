"""What the contracts of linear_cross_entropy, linear_log_probs and their gradients share."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from opforge import Tensor, constant, float32, float64, integers, normal, require


class Saved(NamedTuple):
    """What the backward pass is left, with one axis of tokens. Absent gradients are None."""

    normaliser: Any
    """The log of each token's sum of exponentials."""
    grad_hidden: Any = None
    """These are of the sum of the losses, in the normaliser's dtype."""
    grad_weight: Any = None
    grad_bias: Any = None


def _saved_shapes(hidden: Any, weight: Any, bias: Any, precompute: str) -> dict[str, Any]:
    """The largest come first, so that they are aligned."""
    tokens, (classes, width) = math.prod(hidden.shape[:-1]), weight.shape
    shapes: dict[str, Any] = {}
    if precompute == "all":
        shapes["grad_weight"] = (classes, width)
    if precompute != "none":
        shapes["grad_hidden"] = (tokens, width)
    if precompute == "all" and bias is not None:
        shapes["grad_bias"] = (classes,)
    return shapes | {"normaliser": (tokens,)}


def saved_size(hidden: Any, weight: Any, bias: Any, precompute: str) -> Any:
    return sum(map(math.prod, _saved_shapes(hidden, weight, bias, precompute).values()))


def split_saved(saved: Any, hidden: Any, weight: Any, bias: Any, precompute: str) -> Saved:
    """Views of a forward call's last output."""
    flat, start, parts = saved.reshape(-1), 0, {}
    for name, shape in _saved_shapes(hidden, weight, bias, precompute).items():
        parts[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start = start + math.prod(shape)
    return Saved(**parts)


def check(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    reduction: str,
    bias: Tensor | None,
    precompute: str,
) -> tuple[Tensor, Tensor]:
    """The loss, and the normaliser. Precomputed gradients share a flat tensor with that."""
    require(hidden.ndim > 0, "hidden must be [..., width]")
    require(weight.ndim == 2, "weight must be [classes, width]")
    require(weight.shape[1] == hidden.shape[-1], "weight must be [classes, width]")
    require(weight.shape[0] > 0, "there must be at least one class")
    require(target.shape == hidden.shape[:-1], "target must have hidden's shape less its last axis")
    require(reduction in ("mean", "sum", "none"), 'reduction must be "mean", "sum" or "none"')
    require(precompute in ("none", "hidden", "all"), 'precompute must be "none", "hidden" or "all"')
    require(
        precompute != "all" or reduction != "none",
        "precomputing the weight's gradient needs a reduction, since it sums over the tokens",
    )
    dtype = float64 if hidden.dtype == float64 else float32
    saved = None if precompute == "none" else (saved_size(hidden, weight, bias, precompute),)
    return target.like(None if reduction == "none" else (), dtype), target.like(saved, dtype)


def check_terms(
    weight: Tensor, bias: Tensor | None, soft_cap: float | None, label_smoothing: float
) -> None:
    if bias is not None:
        require(bias.shape == weight.shape[:1], "bias must be [classes]")
    if soft_cap is not None:
        require(0 < soft_cap < math.inf, "soft_cap must be positive and finite, or None")
    require(0 <= label_smoothing <= 1, "label_smoothing must be from 0 to 1")


def gradients(
    dloss: Tensor,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    normaliser: Tensor,
    reduction: str,
    frozen_weight: bool,
    bias: Tensor | None,
    precomputed: str,
) -> tuple[Tensor, Tensor]:
    """Checks a backward call, and gives the gradients of hidden and weight."""
    loss, saved = check(hidden, weight, target, reduction, bias, precomputed)
    require(dloss.shape == loss.shape, "dloss must have the shape of the loss")
    shape = "target" if precomputed == "none" else "the forward call's"
    require(normaliser.shape == saved.shape, f"normaliser must have the shape of {shape}")
    require(precomputed != "hidden" or frozen_weight, "the weight's gradient was not precomputed")
    return hidden.like(), weight.like((0, weight.shape[1]) if frozen_weight else None)


def loss_gradients(
    ops: Any,
    needs: frozenset[str],
    grad: Any,
    hidden: Any,
    weight: Any,
    target: Any,
    saved: Any,
    ignore_index: int,
    reduction: str,
    bias: Any,
    terms: tuple[Any, ...],
    precompute: str,
) -> Any:
    """The backward rule. `terms` are the scale, soft cap, label smoothing and z-loss."""
    if precompute != "none" and not _serves(precompute, needs):
        saved = split_saved(saved, hidden, weight, bias, precompute).normaliser
        saved, precompute = saved.reshape(target.shape), "none"
    call = grad, hidden, weight, target, saved, ignore_index, reduction, "weight" not in needs
    if "bias" in needs:
        return ops.linear_cross_entropy_bias_backward(*call, bias, *terms, precompute)
    return *ops.linear_cross_entropy_backward(*call, bias, *terms, precompute), None


def _serves(precompute: str, needs: frozenset[str]) -> bool:
    import torch

    # Under create_graph they would be constants, and second derivatives would be lost.
    return not torch.is_grad_enabled() and (precompute == "all" or needs == {"hidden"})


def case(tokens: tuple[int, ...], width: int, classes: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden": normal(*tokens, width),
        "weight": normal(classes, width, std=width**-0.5),
        "target": integers(*tokens, high=classes),
        "ignore_index": -100,
        "reduction": "mean",
        "_label": f"{classes} classes",
    } | others


def sample_cases() -> Iterator[dict[str, Any]]:
    yield case((2, 9), 24, 7, ignore_index=3)
    yield case((5,), 8, 8203, target=constant([8202, -100, 0, 8192, 8191]), reduction="sum")
    yield case((11,), 13, 131, reduction="none")
    yield case((), 8, 5)
    yield case((0,), 8, 5, reduction="sum")
    yield case((7,), 16, 45, soft_cap=1.5, scale=0.75, reduction="none")
    yield case((6,), 8, 19, label_smoothing=0.2, z_loss=0.05, ignore_index=3)
    yield case((4,), 8, 33, bias=normal(33))
    every_term = {"scale": 2.0, "soft_cap": 4.0, "label_smoothing": 0.1, "z_loss": 0.01}
    yield case((3,), 8, 8200, bias=normal(8200), reduction="sum", **every_term)
    yield case((2, 5), 16, 48, ignore_index=3, precompute="all")
    yield case((3,), 8, 21, bias=normal(21), reduction="sum", precompute="all", **every_term)
    yield case((0,), 8, 5, reduction="sum", precompute="all")
    yield case((5,), 8, 19, reduction="none", precompute="hidden", _gradients=["hidden"])


def backward_cases() -> Iterator[dict[str, Any]]:
    for each in sample_cases():
        tokens = each["hidden"].shape[:-1]
        dloss = normal(*tokens) if each["reduction"] == "none" else normal()
        each |= {"dloss": dloss, "normaliser": normal(*tokens, mean=8), "_gradients": []}
        if precomputed := each.pop("precompute", None):
            size = saved_size(each["hidden"], each["weight"], each.get("bias"), precomputed)
            each |= {"normaliser": normal(size), "precomputed": precomputed}
            each["frozen_weight"] = precomputed == "hidden"
        yield each
