"""torch._grouped_mm, with its offsets made safe and the rows that it leaves unwritten cleared."""

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ..grouped_mm import clamped, dense, why_not

PLATFORMS = ("cuda",)


@triton.jit(do_not_specialize=["last", "rows"])
def _clear_rest(out: tl.tensor, ends: tl.tensor, last: int, rows: int, N: tl.constexpr) -> None:
    BLOCK: tl.constexpr = 4096
    start, end = tl.load(ends + last).to(tl.int64) * N, rows.to(tl.int64) * N
    for first in range(start + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out + at, 0.0, at < end)


def plan(x: Tensor, weight: Tensor, offsets: Tensor) -> str | None:
    return why_not([x, weight], offsets.numel)


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    ends = clamped(offsets, len(x))
    weight = dense(weight.mT).mT if weight.stride(1) == 1 else dense(weight)
    out = torch._grouped_mm(dense(x), weight, ends)
    _clear_rest[(128,)](out, ends, len(ends) - 1, *out.shape)
    return out
