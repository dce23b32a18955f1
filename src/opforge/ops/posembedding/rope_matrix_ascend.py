"""rope_matrix and its backward in Triton for an Ascend NPU, with the product on the cube units."""

import torch
import triton
import triton.language as tl

from .. import triton_portable as portable
from ..triton_ascend import grid
from ..triton_portable import dot

MAX_WIDTH = 128
ROWS = 16


@triton.jit(do_not_specialize=["planes", "length"])
def _rotate(
    x: tl.tensor,
    matrix: tl.tensor,
    sin: tl.tensor,
    cos: tl.tensor,
    out: tl.tensor,
    planes: int,
    length: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, COLUMNS)[:, None]
    entries = tl.load(matrix + depth * WIDTH + column, (depth < WIDTH) & (column < WIDTH), 0.0)
    tiles = planes * tl.cdiv(length, ROWS)
    for tile in portable.steps(tl.program_id(0), tiles, tl.num_programs(0)):
        first = tile // planes * ROWS
        inside = (row < length - first) & (column < WIDTH)
        in_table = tl.cast(first, tl.int64) * WIDTH
        in_x = tl.cast(tile % planes, tl.int64) * length * WIDTH + in_table
        values = tl.load(x + in_x + row * WIDTH + column, inside, 0.0)
        sines = tl.load(sin + in_table + row * WIDTH + column, inside, 0.0).to(tl.float32)
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
        if BACKWARD:
            turned = dot(values * sines, entries, zeros)
        else:
            turned = dot(values, entries, zeros) * sines
        cosines = tl.load(cos + in_table + row * WIDTH + column, inside, 0.0).to(tl.float32)
        result = values.to(tl.float32) * cosines + turned
        tl.store(out + in_x + row * WIDTH + column, result, inside)


def rotate(x: torch.Tensor, matrix: torch.Tensor, *others: torch.Tensor, backward: bool) -> None:
    """others are sin, cos and the output."""
    if x.numel():
        batch, heads, length, width = x.shape
        columns = max(triton.next_power_of_2(width), 16)
        matrix = matrix.mT.contiguous() if backward else matrix
        _rotate[grid(batch * heads * triton.cdiv(length, ROWS))](
            x, matrix, *others, batch * heads, length, width, ROWS, columns, backward
        )
