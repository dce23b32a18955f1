import torch
import triton
import triton.language as tl

from opforge import Tensor

from ... import triton_portable as portable
from ...triton_ascend import grid, why_not
from ..rows_ascend import inverse_rms, tile_shape

PLATFORMS = ("ascend",)
TILE = 2048
MAX_HIDDEN = 4096


@triton.jit(do_not_specialize=["rows"])
def _differentiate(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    rows: int,
    hidden: int,
    eps: float,
    offset: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    weights = offset + tl.load(weight + column, column < hidden, 0.0).to(tl.float32)
    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in portable.steps(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        start, inside = tl.cast(first, tl.int64) * hidden, (row < rows - first) & (column < hidden)
        values = tl.load(x + start + row * hidden + column, inside, 0.0).to(tl.float32)
        grads = tl.load(dy + start + row * hidden + column, inside, 0.0).to(tl.float32)
        scale = inverse_rms(values, hidden, eps)
        if ROWS > 1:  # With eps at 0, a row past the last would put NaN in the share.
            scale = tl.where(row < rows - first, scale, 0.0)
        normed, weighted = values * scale, grads * weights
        along_x = tl.sum(weighted * normed, 1)[:, None] / hidden
        result = scale * (weighted - normed * along_x)
        tl.store(grad_x + start + row * hidden + column, result, inside)
        share += grads * normed
    total = tl.sum(share, 0)[None, :]
    tl.store(shares + tl.program_id(0) * hidden + column, total, column < hidden)


def plan(dy: Tensor, x: Tensor, *others: object) -> str | None:
    return why_not(x, MAX_HIDDEN)


def launch(
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float,
    grad_x: torch.Tensor,
    grad_weight: torch.Tensor,
) -> None:
    if not x.numel():
        grad_weight.zero_()
        return
    hidden = x.shape[-1]
    rows, tile = x.numel() // hidden, tile_shape(hidden, TILE)
    programs = grid(triton.cdiv(rows, tile[0]))
    shares = x.new_empty(*programs, hidden, dtype=torch.float32)
    _differentiate[programs](dy, x, weight, grad_x, shares, rows, hidden, eps, offset, *tile)
    grad_weight.copy_(shares.sum(0))
