import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...triton_portable import MAX_STAGES, dot, steps
from ..groups import check_offsets
from ..groups_triton import edges, pick, slots_for, why_not


@triton.jit(do_not_specialize=["rows"])
def _accumulate(
    dy: tl.tensor,
    x: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    rows: int,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    group, slots = tl.program_id(1), tl.arange(0, SLOTS)
    ends = edges(offsets, slots, GROUPS, rows)
    start, end = pick(ends, slots == group - 1), pick(ends, slots == group)
    depth = tl.program_id(0) // across * DEPTH + tl.arange(0, DEPTH)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_depth, in_width = (depth < K) | (K % DEPTH == 0), (column < N) | (N % COLUMNS == 0)

    row = tl.arange(0, ROWS)
    left = x + (start.to(tl.int64) + row[None, :]) * K + depth
    right = dy + (start.to(tl.int64) + row[:, None]) * N + column
    total = tl.zeros((DEPTH, COLUMNS), tl.float32)
    for first in steps(start, end, ROWS):
        more = row < end - first
        a = tl.load(left, more[None, :] & in_depth, 0.0)
        b = tl.load(right, more[:, None] & in_width, 0.0)
        total = dot(a, b, total)
        left += ROWS * K
        right += ROWS * N
    tl.store(out + (group.to(tl.int64) * K + depth) * N + column, total, in_depth & in_width)


def _tiling(dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """Depth, columns and rows of a tile; warps and stages."""
    return (64, 64, 32, 4, 2) if dtype == torch.float32 else (128, 128, 64, 4, 3)


def plan(dy: Tensor, x: Tensor, offsets: Tensor) -> str | None:
    return why_not(x, offsets)


def launch(dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
    check_offsets(offsets, len(x))
    if not out.numel():
        return
    groups, depth, width = out.shape
    *tile, warps, stages = _tiling(x.dtype)
    grid = (triton.cdiv(depth, tile[0]) * triton.cdiv(width, tile[1]), groups)
    sizes = (len(x), groups, slots_for(groups), depth, width, *tile)
    _accumulate[grid](
        dy, x, offsets, out, *sizes, num_warps=warps, num_stages=min(stages, MAX_STAGES)
    )
