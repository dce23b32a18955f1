"""Chunks in plain PyTorch, for any device."""

from typing import Any

import torch

from opforge import Error

from ..cross_entropy_chunks import forward


def launch(
    hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int, *rest: Any
) -> None:
    if target.is_cpu:
        wrong = target[(target != ignore_index) & ((target < 0) | (target >= len(weight)))]
        if len(wrong):
            raise Error(
                "linear_cross_entropy: a target is out of range",
                needs=f"0 to {len(weight) - 1}, or ignore_index, which is {ignore_index}",
                found=str(int(wrong[0])),
            )
    forward(_absorb, hidden, weight, target, ignore_index, *rest)


def _absorb(
    logits: torch.Tensor,
    target: torch.Tensor,
    first: int,
    normaliser: torch.Tensor,
    picked: torch.Tensor,
) -> None:
    wide, column = logits.to(normaliser.dtype), (target - first).long()
    nearest = column.clamp(0, logits.shape[1] - 1)
    torch.where(nearest == column, wide.gather(1, nearest[:, None])[:, 0], picked, out=picked)
    largest = wide.amax(1)
    here = wide.sub_(largest[:, None]).exp_().sum(1).log_() + largest
    torch.logaddexp(normaliser, here, out=normaliser)
