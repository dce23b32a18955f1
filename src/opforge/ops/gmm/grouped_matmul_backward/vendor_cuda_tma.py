"""A Triton kernel for Hopper."""

import torch

from opforge import Tensor

from .. import hopper
from ..grouped_mm import dense

PLATFORMS = ("cuda",)


def plan(dy: Tensor, x: Tensor, offsets: Tensor) -> str | None:
    return hopper.why_not(x, dy, offsets.numel, (hopper.ROWS, hopper.ROWS))


def grouped_matmul_backward(
    dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    from ..groups_triton import clamped
    from ..hopper_triton import accumulate

    return accumulate(dense(dy), dense(x), clamped(offsets, len(x)))
