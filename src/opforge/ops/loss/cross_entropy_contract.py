"""What the contracts of linear_cross_entropy and its backward operators share."""

import math
from collections.abc import Iterator
from typing import Any

from opforge import Tensor, constant, float32, float64, integers, normal, require


def check(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss and the normaliser, which is the log of each token's sum of exponentials."""
    require(hidden.ndim > 0, "hidden must be [..., width]")
    require(weight.ndim == 2, "weight must be [classes, width]")
    require(weight.shape[1] == hidden.shape[-1], "weight must be [classes, width]")
    require(weight.shape[0] > 0, "there must be at least one class")
    require(target.shape == hidden.shape[:-1], "target must have hidden's shape less its last axis")
    require(reduction in ("mean", "sum", "none"), 'reduction must be "mean", "sum" or "none"')
    dtype = float64 if hidden.dtype == float64 else float32
    return target.like(None if reduction == "none" else (), dtype), target.like(dtype=dtype)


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
) -> tuple[Tensor, Tensor]:
    """Checks a backward call, and gives the gradients of hidden and weight."""
    loss, _ = check(hidden, weight, target, reduction)
    require(dloss.shape == loss.shape, "dloss must have the shape of the loss")
    require(normaliser.shape == target.shape, "normaliser must have the shape of target")
    return hidden.like(), weight.like((0, weight.shape[1]) if frozen_weight else None)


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


def backward_cases() -> Iterator[dict[str, Any]]:
    for each in sample_cases():
        tokens = each["hidden"].shape[:-1]
        dloss = normal(*tokens) if each["reduction"] == "none" else normal()
        yield each | {"dloss": dloss, "normaliser": normal(*tokens, mean=8), "_gradients": []}
