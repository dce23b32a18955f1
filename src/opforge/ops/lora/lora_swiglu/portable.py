import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...triton_portable import dot, steps
from ..tiles_triton import load, sigmoid, split, store, tiling, why_not


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    low: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    scale: float,
    tokens: int,
    width: int,
    span: int,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes a block of rows along one span of columns, for its share of low_down."""
    rows, ranks = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    low_gate = load(low, rows, ranks, 2 * RANK, tokens, RANK)
    low_up = load(low + RANK, rows, ranks, 2 * RANK, tokens, RANK)
    zeros, share = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for start in steps(0, span, COLUMNS, num_stages=STAGES):
        columns = tl.program_id(1) * span + start + tl.arange(0, COLUMNS)
        g = scale * dot(low_gate, load(b_gate, columns, ranks, RANK, width, RANK).T, zeros)
        u = scale * dot(low_up, load(b_up, columns, ranks, RANK, width, RANK).T, zeros)
        g += load(gate, rows, columns, width, tokens, width).to(tl.float32)
        u += load(up, rows, columns, width, tokens, width).to(tl.float32)
        inner = (g * sigmoid(g) * u).to(low_gate.dtype)
        store(out, rows, columns, width, tokens, width, inner)
        share = dot(inner, load(a_down, ranks, columns, width, RANK, width).T, share)
    shares += tl.program_id(1).to(tl.int64) * tokens * RANK
    store(shares, rows, ranks, RANK, tokens, RANK, scale * share)


def plan(
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float,
) -> str | None:
    return why_not(gate, a_down)


def launch(
    gate: torch.Tensor,
    up: torch.Tensor,
    low: torch.Tensor,
    b_gate: torch.Tensor,
    b_up: torch.Tensor,
    a_down: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    low_down: torch.Tensor,
) -> None:
    if not gate.numel():
        low_down.zero_()
        return
    (tokens, width), rank = gate.shape, a_down.shape[0]
    tiles = tiling(gate, rank)
    blocks = -(-tokens // tiles.rows)
    spans, span = split(width, tiles.columns, blocks, gate.device)
    shares = gate.new_empty((spans, tokens, rank))
    tensors = (gate, up, low, b_gate, b_up, a_down, out, shares)
    _activate[blocks, spans](*tensors, scale, tokens, width, span, rank, *tiles, num_warps=8)
    torch.sum(shares, 0, out=low_down)
