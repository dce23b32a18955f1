from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...triton_portable import MAX_STAGES, dot
from ..groups import check_offsets
from ..groups_triton import edges, pick, slots_for, why_not

STRIDED = True


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    rows: int,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Each group starts a new tile. The grid has enough for the worst case, and the rest leave.
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    tile, slots = tl.program_id(0) // across, tl.arange(0, SLOTS)
    starts, ends = edges(offsets, slots - 1, GROUPS, rows), edges(offsets, slots, GROUPS, rows)
    tiles = tl.cdiv(ends - starts, ROWS)
    through = tl.cumsum(tiles)
    group = tl.sum((through <= tile).to(tl.int32))
    if group > GROUPS:
        return
    first = pick(starts + (tile - through + tiles) * ROWS, slots == group)
    row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    in_group = row < pick(ends, slots == group)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if group < GROUPS:
        depth = tl.arange(0, DEPTH).to(tl.int64)
        left = x + row * x_strides[0] + depth[None, :] * x_strides[1]
        right = weight + group.to(tl.int64) * weight_strides[0]
        right += depth[:, None] * weight_strides[1] + column * weight_strides[2]
        for done in range(0, K, DEPTH):
            more = (depth < K - done) | (K % DEPTH == 0)
            a = tl.load(left, in_group & more[None, :], 0.0)
            b = tl.load(right, more[:, None] & ((column < N) | (N % COLUMNS == 0)), 0.0)
            total = dot(a, b, total)
            left += DEPTH * tl.cast(x_strides[1], tl.int64)
            right += DEPTH * tl.cast(weight_strides[1], tl.int64)
    tl.store(out + row * N + column, total, in_group & (column < N))


def _tiling(rows_per_group: int, dtype: torch.dtype) -> Tiling:
    """The 16-bit tiles were chosen on an H200, among those that fit 99 KB of shared memory."""
    if dtype == torch.float32:
        return Tiling(16 if rows_per_group <= 16 else 64, 64, 32, 4, 2)
    if rows_per_group <= 8:
        return Tiling(16, 64, 128, 4, 4)
    return Tiling(64, 128, 64, 4, 4) if rows_per_group <= 32 else Tiling(128, 128, 64, 4, 3)


def plan(x: Tensor, weight: Tensor, offsets: Tensor) -> str | None:
    return why_not(x, offsets)


def launch(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    rows, (groups, depth, width) = len(x), weight.shape
    check_offsets(offsets, rows)
    if not out.numel():
        return
    tiling = _tiling(rows // groups, x.dtype)
    tiles = min(rows // tiling.rows + groups + 1, rows) * triton.cdiv(width, tiling.columns)
    tensors = (x, weight, offsets.contiguous(), out)
    sizes = (groups, slots_for(groups), depth, width, tiling.rows, tiling.columns, tiling.depth)
    _multiply[(tiles,)](
        *(*tensors, rows, x.stride(), weight.stride(), *sizes),
        num_warps=tiling.warps,
        num_stages=min(tiling.stages, MAX_STAGES),
    )
