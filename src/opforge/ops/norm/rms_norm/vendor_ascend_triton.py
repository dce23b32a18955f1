import torch
import triton
import triton.language as tl

from opforge import Tensor

from ... import triton_portable as portable
from ...triton_ascend import grid, why_not
from ..rows_ascend import inverse_rms, tile_shape

PLATFORMS = ("ascend",)
TILE = 4096
MAX_HIDDEN = 8192


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    hidden: int,
    eps: float,
    offset: float,
    ROUND_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    weights = offset + tl.load(weight + column, column < hidden, 0.0).to(tl.float32)
    for first in portable.steps(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        start, inside = tl.cast(first, tl.int64) * hidden, (row < rows - first) & (column < hidden)
        tile = tl.load(x + start + row * hidden + column, inside, 0.0).to(tl.float32)
        normed = tile * inverse_rms(tile, hidden, eps)
        if ROUND_FIRST:
            normed = normed.to(out.dtype.element_ty).to(tl.float32)
        tl.store(out + start + row * hidden + column, normed * weights, inside)


def plan(x: Tensor, *others: object) -> str | None:
    return why_not(x, MAX_HIDDEN)


def launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float,
    round_first: bool,
    out: torch.Tensor,
) -> None:
    if x.numel():
        hidden = x.shape[-1]
        rows, tile = x.numel() // hidden, tile_shape(hidden, TILE)
        _normalise[grid(triton.cdiv(rows, tile[0]))](
            x, weight, out, rows, hidden, eps, offset, round_first, *tile
        )
