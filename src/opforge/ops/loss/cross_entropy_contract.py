"""What the contracts of linear_cross_entropy and its backward share."""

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
