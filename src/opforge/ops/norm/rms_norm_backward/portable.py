import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...single_precision import too_precise
from ..rows_triton import inverse_rms, warps_for

MAX_HIDDEN = 32768
MAX_PROGRAMS = 512


@triton.jit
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
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < hidden
    weights = offset + tl.load(weight + columns, inside, 0.0).to(tl.float32)
    share = tl.zeros((BLOCK,), tl.float32)
    row = tl.program_id(0).to(tl.int64)
    while row < rows:
        offsets = row * hidden + columns
        values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        grads = tl.load(dy + offsets, inside, 0.0).to(tl.float32)
        scale = inverse_rms(values, hidden, eps)
        normed, weighted = values * scale, grads * weights
        along_x = tl.sum(weighted * normed) / hidden
        tl.store(grad_x + offsets, scale * (weighted - normed * along_x), inside)
        share += grads * normed
        row += tl.num_programs(0)
    tl.store(shares + tl.program_id(0) * hidden + columns, share, inside)


def plan(dy: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> str | None:
    if reason := too_precise(x):
        return reason
    return f"holds rows of at most {MAX_HIDDEN}" if x.shape[-1] > MAX_HIDDEN else None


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
    rows, block = x.numel() // hidden, triton.next_power_of_2(hidden)
    shares = x.new_empty(min(rows, MAX_PROGRAMS), hidden, dtype=torch.float32)
    _differentiate[(len(shares),)](
        dy,
        x,
        weight,
        grad_x,
        shares,
        rows,
        hidden,
        eps,
        offset,
        block,
        num_warps=warps_for(block),
    )
    grad_weight.copy_(shares.sum(0))
