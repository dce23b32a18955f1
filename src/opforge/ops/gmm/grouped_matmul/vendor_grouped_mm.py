"""torch._grouped_mm, with its offsets made safe and the rows that it leaves unwritten cleared."""

import torch

from opforge import Tensor
from opforge.frameworks.torch import compat

from ..grouped_mm import dense, why_not, why_too_small

PLATFORMS = ("cuda",)


def plan(x: Tensor, weight: Tensor, offsets: Tensor) -> str | None:
    return why_too_small(x, offsets) or why_not([x, weight], offsets.numel)


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    from ..groups_triton import clamped, clear_rest

    ends = clamped(offsets, len(x))
    weight = dense(weight.mT).mT if weight.stride(1) == 1 else dense(weight)
    out: torch.Tensor = compat.grouped_mm(dense(x), weight, offs=ends)
    clear_rest(out, ends)
    return out
