"""PyTorch's GEMM for each group, straight into the output."""

import torch

from ..groups import group_slices
from ..product import multiply

PLATFORMS = ("cpu",)
STRIDED = True


def launch(dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    for index, group in enumerate(group_slices(offsets, len(x))):
        multiply(x[group].T, dy[group], out[index])
