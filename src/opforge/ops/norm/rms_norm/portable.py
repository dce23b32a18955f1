import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...single_precision import too_precise
from ..rows_triton import inverse_rms, warps_for

MAX_HIDDEN = 65536


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    hidden: int,
    eps: float,
    offset: float,
    ROUND_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < hidden
    offsets = tl.program_id(0).to(tl.int64) * hidden + columns
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    normed = row * inverse_rms(row, hidden, eps)
    if ROUND_FIRST:
        normed = normed.to(out.dtype.element_ty).to(tl.float32)
    weights = offset + tl.load(weight + columns, inside).to(tl.float32)
    tl.store(out + offsets, normed * weights, inside)


def plan(x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> str | None:
    if reason := too_precise(x):
        return reason
    return f"holds rows of at most {MAX_HIDDEN}" if x.shape[-1] > MAX_HIDDEN else None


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
        block = triton.next_power_of_2(hidden)
        _normalise[(x.numel() // hidden,)](
            x, weight, out, hidden, eps, offset, round_first, block, num_warps=warps_for(block)
        )
