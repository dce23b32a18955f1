"""Reads the offsets on the device, clamping bad ones as group_slices does."""

import triton
import triton.language as tl

from opforge import Tensor, float64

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
    if x.dtype == float64:
        return "has no float64 variant"
    return f"takes fewer than {MAX_GROUPS} groups" if offsets.numel >= MAX_GROUPS else None
