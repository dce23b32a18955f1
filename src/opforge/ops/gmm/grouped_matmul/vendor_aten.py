"""PyTorch's GEMM for each group, straight into the output."""

import torch

from ...products_cpu import multiply
from ..groups import group_slices

PLATFORMS = ("cpu",)
STRIDED = True


def launch(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    groups = group_slices(offsets, len(x))
    for index, group in enumerate(groups):
        if group.start < group.stop:
            multiply(x[group], weight[index], out[group])
    out[groups[-1].stop :].zero_()
