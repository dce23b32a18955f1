"""rope_matrix and its backward on the matrix units, which keep up with memory for any matrix."""

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ..single_precision import too_precise
from ..triton_portable import dot

MAX_WIDTH = 256


@triton.jit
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
    # Neighbouring programs share rows of the tables.
    program = tl.program_id(0).to(tl.int64)
    positions = program // planes * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)
    inside = (positions < length) & (columns[None, :] < WIDTH)
    in_table = positions * WIDTH + columns[None, :]
    in_x = program % planes * length * WIDTH + in_table

    in_matrix = (columns[:, None] < WIDTH) & (columns[None, :] < WIDTH)
    entries = tl.load(matrix + columns[:, None] * WIDTH + columns[None, :], in_matrix, 0.0)
    values = tl.load(x + in_x, inside, 0.0)
    sines = tl.load(sin + in_table, inside, 0.0).to(tl.float32)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    if BACKWARD:
        turned = dot(values * sines, tl.trans(entries), zeros)
    else:
        turned = dot(values, entries, zeros) * sines
    cosines = tl.load(cos + in_table, inside, 0.0).to(tl.float32)
    tl.store(out + in_x, values.to(tl.float32) * cosines + turned, inside)


def why_not(x: Tensor) -> str | None:
    if reason := too_precise(x):
        return reason
    # The whole matrix must fit in shared memory.
    limit = MAX_WIDTH * 16 // x.dtype.bits
    return f"takes {x.dtype} rows of at most {limit}" if x.shape[-1] > limit else None


def rotate(x: torch.Tensor, *others: torch.Tensor, backward: bool) -> None:
    """others are the matrix, sin, cos and the output."""
    if x.numel():
        batch, heads, length, width = x.shape
        rows = 16 if x.dtype == torch.float32 else 64
        columns = max(triton.next_power_of_2(width), 16)
        grid = (batch * heads * triton.cdiv(length, rows),)
        _rotate[grid](
            x, *others, batch * heads, length, width, rows, columns, backward, num_warps=8
        )
