"""A persistent Triton kernel for Hopper."""

import torch

from opforge import Tensor

from .. import hopper
from ..grouped_mm import dense, why_too_small

PLATFORMS = ("cuda",)


def plan(x: Tensor, weight: Tensor, offsets: Tensor) -> str | None:
    multiples = hopper.DEPTH, hopper.COLUMNS
    return why_too_small(x, offsets) or hopper.why_not(x, weight, offsets.numel, multiples)


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    from ..hopper_triton import multiply

    transposed = weight.stride(1) == 1
    matrices = dense(weight.mT if transposed else weight)
    return multiply(dense(x), matrices, offsets.contiguous(), transposed)
