"""torch._grouped_mm, with its offsets made safe and the rows that it leaves unwritten cleared."""

import torch

from opforge import Tensor
from opforge.frameworks.torch import compat

from ..grouped_mm import dense, why_not

PLATFORMS = ("cuda",)

SMALL_GROUP_ROWS = 64
"""Up to this average, portable.triton took 0.7 to 0.9 of the time on an H200, in one launch."""


def plan(x: Tensor, weight: Tensor, offsets: Tensor) -> str | None:
    if x.shape[0] <= SMALL_GROUP_ROWS * offsets.numel:
        return f"is slower than Triton for groups of up to {SMALL_GROUP_ROWS} rows on average"
    return why_not([x, weight], offsets.numel)


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    from ..groups_triton import clamped, clear_rest

    ends = clamped(offsets, len(x))
    weight = dense(weight.mT).mT if weight.stride(1) == 1 else dense(weight)
    out: torch.Tensor = compat.grouped_mm(dense(x), weight, offs=ends)
    clear_rest(out, ends)
    return out
