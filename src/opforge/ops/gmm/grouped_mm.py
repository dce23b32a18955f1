"""What it takes to call torch._grouped_mm, which stops the device if an offset is bad.

Every machine imports the vendor files, so they import Triton only once they run.
"""

import importlib.util

import torch

from opforge import Tensor, bfloat16
from opforge.frameworks.torch import compat

MAX_GROUPS = 1023

SMALL_GROUP_ROWS = 64
"""Up to this average, portable.triton took 0.7 to 0.9 of the time on an H200, in one launch."""


def why_not(matrices: list[Tensor], groups: int) -> str | None:
    if compat.grouped_mm is None:
        return "needs a grouped_mm, which this PyTorch does not have"
    if matrices[0].dtype != bfloat16:
        return "takes only bfloat16"
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return "needs compute capability 9 or 10"
    if not importlib.util.find_spec("triton"):
        return "triton is not installed"
    if groups > MAX_GROUPS:
        return f"takes at most {MAX_GROUPS} groups"
    if any(not each.numel or each.shape[-1] % 8 for each in matrices):
        return "needs K and N to be multiples of 8, and no size of 0"
    return None


def why_too_small(x: Tensor, offsets: Tensor) -> str | None:
    if x.shape[0] <= SMALL_GROUP_ROWS * offsets.numel:
        return (
            f"is slower than portable.triton for groups of up to {SMALL_GROUP_ROWS} rows on average"
        )
    return None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
