from typing import Any

import torch

from ..precomputing import wanted


def linear_log_probs(
    op: Any,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int = -100,
    reduction: str = "none",
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    with_entropy: bool = False,
    with_accuracy: bool = False,
    precompute: str | None = None,
) -> Any:
    trains_entropy = with_entropy and reduction == "none"
    if precompute is None:
        precompute = "none" if trains_entropy else wanted(hidden, weight, bias, reduction)
    options = bias, scale, soft_cap, with_entropy, with_accuracy, precompute
    results = op(hidden, weight, target, ignore_index, reduction, *options)
    if isinstance(results[1], torch.Tensor) and not trains_entropy:
        return results[0], results[1].detach(), results[2]
    return results
