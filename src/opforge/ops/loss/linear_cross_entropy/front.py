from typing import Any

import torch

from ..precomputing import wanted


def linear_cross_entropy(
    op: Any,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    precompute: str | None = None,
) -> Any:
    if precompute is None:
        precompute = wanted(hidden, weight, bias, reduction)
    terms = bias, scale, soft_cap, label_smoothing, z_loss
    return op(hidden, weight, target, ignore_index, reduction, *terms, precompute)
