import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...single_precision import too_precise

_BLOCK = 2048


@triton.jit(do_not_specialize=["relu"])
def _differentiate(
    dy: tl.tensor, x: tl.tensor, out: tl.tensor, count: tl.tensor, relu: int, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    gradient = tl.load(dy + offsets, inside, 0.0).to(tl.float32)
    at = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if relu != 0:
        gradient = tl.where(at <= 0, 0.0, gradient)
    else:
        scaled, bend = 1.5957691216057308 * at, 0.044715 * at * at
        gate = tl.sigmoid(scaled * (1 + bend))
        gradient *= gate + gate * (1 - gate) * scaled * (1 + 3 * bend)
    tl.store(out + offsets, gradient, inside)


def plan(dy: Tensor, x: Tensor, activation: str) -> str | None:
    return too_precise(x)


def launch(dy: torch.Tensor, x: torch.Tensor, activation: str, out: torch.Tensor) -> None:
    if count := x.numel():
        relu = int(activation == "relu")
        _differentiate[(triton.cdiv(count, _BLOCK),)](dy, x, out, count, relu, _BLOCK)
