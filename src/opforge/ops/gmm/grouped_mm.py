"""What it takes to call torch._grouped_mm, which stops the device if an offset is bad."""

from typing import Any

import torch
import triton
import triton.language as tl

from opforge import bfloat16

from .groups_triton import edges, slots_for

MAX_GROUPS = 1023


def why_not(matrices: list[Any], groups: int) -> str | None:
    """The matrices are as a plan sees them."""
    if matrices[0].dtype != bfloat16:
        return "takes only bfloat16"
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return "needs compute capability 9 or 10"
    if groups > MAX_GROUPS:
        return f"takes at most {MAX_GROUPS} groups"
    if any(not each.numel or each.shape[-1] % 8 for each in matrices):
        return "needs K and N to be multiples of 8, and no size of 0"
    return None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@triton.jit(do_not_specialize=["rows"])
def _clamp(
    offsets: tl.tensor, out: tl.tensor, rows: int, GROUPS: tl.constexpr, SLOTS: tl.constexpr
) -> None:
    slots = tl.arange(0, SLOTS)
    tl.store(out + slots, edges(offsets, slots, GROUPS, rows), slots < GROUPS)


def clamped(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    groups = len(offsets)
    out = offsets.new_empty(groups)
    _clamp[(1,)](offsets.contiguous(), out, rows, groups, slots_for(groups), num_warps=1)
    return out
