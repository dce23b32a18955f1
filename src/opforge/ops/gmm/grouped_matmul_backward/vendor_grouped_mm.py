"""torch._grouped_mm, with its offsets made safe."""

import torch

from opforge import Tensor
from opforge.frameworks.torch import compat

from ..grouped_mm import dense, why_not

PLATFORMS = ("cuda",)


def plan(dy: Tensor, x: Tensor, offsets: Tensor) -> str | None:
    return why_not([x, dy], offsets.numel)


def grouped_matmul_backward(
    dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    from ..groups_triton import clamped

    out: torch.Tensor = compat.grouped_mm(dense(x).T, dense(dy), offs=clamped(offsets, len(x)))
    return out
