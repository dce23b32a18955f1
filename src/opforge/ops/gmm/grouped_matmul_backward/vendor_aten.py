"""PyTorch's GEMM for each group, straight into the output."""

import torch

from ...products_cpu import multiply
from ..groups import group_slices

PLATFORMS = ("cpu",)
STRIDED = True


def launch(dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    for index, group in enumerate(group_slices(offsets, len(x))):
        multiply(x[group].T, dy[group], out[index])
