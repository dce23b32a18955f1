import torch
import triton
import triton.language as tl

from opforge import Tensor

from ... import triton_portable as portable
from ...triton_ascend import grid, why_not

PLATFORMS = ("ascend",)
TILE = 2048


@triton.jit(do_not_specialize=["tiles", "last"])
def _differentiate(
    dy: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    tiles: int,
    last: int,
    TILE: tl.constexpr,
) -> None:
    """`last` is the size of the last tile, so that no count needs more than 32 bits."""
    place = tl.arange(0, TILE)
    for tile in portable.steps(tl.program_id(0), tiles, tl.num_programs(0)):
        start = tl.cast(tile, tl.int64) * TILE
        inside = place < tl.where(tile == tiles - 1, last, TILE)
        at = tl.load(gate + start + place, inside, 0.0).to(tl.float32)
        opening = 1 / (1 + tl.exp(-at))
        passed = tl.load(dy + start + place, inside, 0.0).to(tl.float32) * opening
        tl.store(grad_up + start + place, passed * at, inside)
        passed *= tl.load(up + start + place, inside, 0.0).to(tl.float32)
        tl.store(grad_gate + start + place, passed * (1 + at * (1 - opening)), inside)


def plan(dy: Tensor, gate: Tensor, up: Tensor) -> str | None:
    return why_not(dy)


def launch(dy: torch.Tensor, *others: torch.Tensor) -> None:
    if tiles := triton.cdiv(dy.numel(), TILE):
        _differentiate[grid(tiles)](dy, *others, tiles, dy.numel() - (tiles - 1) * TILE, TILE)
