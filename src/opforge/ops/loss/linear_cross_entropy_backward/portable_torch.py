"""Chunks in plain PyTorch, for any device."""

from functools import partial

import torch

from ..cross_entropy_chunks import backward


def _differentiate(
    logits: torch.Tensor,
    target: torch.Tensor,
    first: int,
    normaliser: torch.Tensor,
    scale: torch.Tensor,
) -> None:
    column = (target - first).long()[:, None]
    nearest = column.clamp(0, logits.shape[1] - 1)
    slope = logits.to(normaliser.dtype).sub_(normaliser[:, None]).exp_()
    slope.scatter_add_(1, nearest, -(nearest == column).to(slope.dtype))
    torch.mul(slope, scale[:, None], out=logits)


launch = partial(backward, _differentiate)
