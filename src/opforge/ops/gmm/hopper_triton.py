"""The grouped products with tiles brought by Hopper's tensor memory accelerator (TMA).

Tiles and stages were chosen on an H100, for 128 groups of 512 rows on average.
"""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from .groups_triton import edges, pick, slots_for
from .hopper import COLUMNS, DEPTH, ROWS


@triton.jit(do_not_specialize=["rows"])
def _list_tiles(
    offsets: tl.tensor,
    table: tl.tensor,
    rows: int,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The count of tiles, then each one's group, first row and end row.

    The rows after the last group are one more group.
    """
    tile, slots = tl.program_id(0), tl.arange(0, SLOTS)
    starts, ends = edges(offsets, slots - 1, GROUPS, rows), edges(offsets, slots, GROUPS, rows)
    tiles = tl.cdiv(ends - starts, ROWS)
    through = tl.cumsum(tiles)
    group = tl.sum((through <= tile).to(tl.int32))
    tl.store(table, tl.sum(tiles), tile == 0)
    tl.store(table + 3 * tile + 1, group)
    tl.store(table + 3 * tile + 2, pick(starts + (tile - through + tiles) * ROWS, slots == group))
    tl.store(table + 3 * tile + 3, pick(ends, slots == group))


@triton.jit
def _multiply(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor,
    table: tl.tensor,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = N // COLUMNS
    for at in tl.range(tl.program_id(0), tl.load(table) * across, tl.num_programs(0), flatten=True):
        entry, column = table + 3 * (at // across), at % across * COLUMNS
        group, first, end = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, K, DEPTH):  # It may read the next group's rows, which are not stored.
            left = x.load([first, depth])
            if TRANSPOSED:
                total = tl.dot(left, weight.load([group * N + column, depth]).T, total)
            else:
                total = tl.dot(left, weight.load([group * K + depth, column]), total)
        row = first + tl.arange(0, ROWS)[:, None]
        place = out + row.to(tl.int64) * N + column + tl.arange(0, COLUMNS)[None, :]
        tl.store(place, tl.where(group < GROUPS, total, 0).to(out.dtype.element_ty), row < end)


@triton.jit
def _accumulate(
    x: tl.tensor_descriptor,
    dy: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    ends: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = N // SIDE
    group, tile = tl.program_id(1), tl.program_id(0)
    row, column = tile // across * SIDE, tile % across * SIDE
    start = tl.load(ends + group - 1, group > 0, 0)
    count = tl.load(ends + group) - start
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for done in range(0, count, DEPTH):  # A ragged load gives zeros past the group's end.
        left = load_ragged(x, start, count, [done, row])
        total = tl.dot(left.T, load_ragged(dy, start, count, [done, column]), total)
    out.store([group * K + row, column], total.to(out.dtype))


def multiply(
    x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, transposed: bool
) -> torch.Tensor:
    """weight is dense: [E, N, K] if transposed, else [E, K, N]."""
    (rows, depth), groups = x.shape, len(weight)
    out = x.new_empty(rows, weight.shape[1 if transposed else 2])
    most = rows // ROWS + groups + 1
    table = offsets.new_empty(3 * most + 1)
    _list_tiles[(most,)](offsets, table, rows, groups, slots_for(groups), ROWS, num_warps=1)
    tile = [COLUMNS, DEPTH] if transposed else [DEPTH, COLUMNS]
    _multiply[(torch.cuda.get_device_properties(x.device).multi_processor_count,)](
        TensorDescriptor.from_tensor(x, [ROWS, DEPTH]),
        TensorDescriptor.from_tensor(weight.flatten(0, 1), tile),
        *(out, table, groups, depth, out.shape[1], transposed, ROWS, COLUMNS, DEPTH),
        num_warps=8,
        num_stages=3,
    )
    return out


def accumulate(dy: torch.Tensor, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The weight's gradient, given clamped offsets."""
    depth, width = x.shape[1], dy.shape[1]
    out = x.new_empty(len(ends), depth, width)
    _accumulate[(depth // ROWS * (width // ROWS), len(ends))](
        *(create_ragged_descriptor(each, [DEPTH, ROWS]) for each in (x, dy)),
        TensorDescriptor.from_tensor(out.flatten(0, 1), [ROWS, ROWS]),
        *(ends, depth, width, ROWS, DEPTH),
        num_warps=4,
        num_stages=3,
    )
    return out
