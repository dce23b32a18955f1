"""Reads the offsets on the device, clamping bad ones as group_slices does."""

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ..single_precision import too_precise

MAX_GROUPS = 4096


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def edges(offsets: tl.tensor, at: tl.tensor, groups: int, rows: int) -> tl.tensor:
    """The end rows of the consecutive groups `at`: 0 before the first, `rows` after the last."""
    given = tl.load(offsets + at, (at >= 0) & (at < groups), 0)
    clamped = tl.where(at < groups, tl.minimum(tl.maximum(given, 0), rows), rows)
    return tl.associative_scan(clamped, 0, _larger)


@triton.jit
def pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


def slots_for(groups: int) -> int:
    """A power of two with room for one more group, that of the rows after the last."""
    return max(1 << groups.bit_length(), 8)


def why_not(x: Tensor, offsets: Tensor) -> str | None:
    if reason := too_precise(x):
        return reason
    return f"takes fewer than {MAX_GROUPS} groups" if offsets.numel >= MAX_GROUPS else None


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


@triton.jit(do_not_specialize=["last", "rows"])
def _clear_rest(out: tl.tensor, ends: tl.tensor, last: int, rows: int, N: tl.constexpr) -> None:
    BLOCK: tl.constexpr = 4096
    start, end = tl.load(ends + last).to(tl.int64) * N, tl.cast(rows, tl.int64) * N
    for first in range(start + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out + at, 0.0, at < end)


def clear_rest(out: torch.Tensor, ends: torch.Tensor) -> None:
    """Zero the rows after the last group, given clamped offsets."""
    _clear_rest[(128,)](out, ends, len(ends) - 1, *out.shape)
