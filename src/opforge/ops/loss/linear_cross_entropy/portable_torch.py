"""Chunks in plain PyTorch, for any device."""

from typing import Any

import torch

from opforge import Error

from ..cross_entropy_chunks import forward
from ..cross_entropy_torch import absorb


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
    forward(absorb, hidden, weight, target, ignore_index, *rest)
