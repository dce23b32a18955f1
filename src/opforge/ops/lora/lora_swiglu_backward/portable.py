import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...triton_portable import dot, steps
from ..tiles_triton import load, sigmoid, split, store, tiling, why_not


@triton.jit
def _differentiate(
    dy: tl.tensor,
    dlow_down: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    low: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    low_shares: tl.tensor,
    factor_shares: tl.tensor,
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
    """A program takes a block of columns down one span of rows.

    It sums the factors' gradients in registers, and writes its share of low's for each row.
    """
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED)
    bg = load(b_gate, columns, ranks, RANK, width, RANK)
    bu = load(b_up, columns, ranks, RANK, width, RANK)
    ad = load(a_down, ranks, columns, width, RANK, width)
    zeros, narrow = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    of_bg = tl.zeros((COLUMNS, PADDED), tl.float32)
    of_bu, of_ad = of_bg, of_bg
    low_shares += tl.program_id(0).to(tl.int64) * tokens * 2 * RANK
    for start in steps(0, span, ROWS, num_stages=STAGES):
        rows = tl.program_id(1) * span + start + tl.arange(0, ROWS)
        low_gate = load(low, rows, ranks, 2 * RANK, tokens, RANK)
        low_up = load(low + RANK, rows, ranks, 2 * RANK, tokens, RANK)
        dlow = load(dlow_down, rows, ranks, RANK, tokens, RANK)
        g = load(gate, rows, columns, width, tokens, width).to(tl.float32)
        g += scale * dot(low_gate, bg.T, zeros)
        u = load(up, rows, columns, width, tokens, width).to(tl.float32)
        u += scale * dot(low_up, bu.T, zeros)
        d = load(dy, rows, columns, width, tokens, width).to(tl.float32)
        d += scale * dot(dlow, ad, zeros)

        opening = sigmoid(g)
        activated = g * opening
        inner = (activated * u).to(bg.dtype)
        du = (d * activated).to(bg.dtype)
        dg = (d * u * (opening + activated * (1.0 - opening))).to(bg.dtype)
        store(grad_gate, rows, columns, width, tokens, width, dg)
        store(grad_up, rows, columns, width, tokens, width, du)

        of_ad = dot(inner.T, dlow, of_ad)
        of_bg = dot(dg.T, low_gate, of_bg)
        of_bu = dot(du.T, low_up, of_bu)
        store(low_shares, rows, ranks, 2 * RANK, tokens, RANK, scale * dot(dg, bg, narrow))
        store(low_shares + RANK, rows, ranks, 2 * RANK, tokens, RANK, scale * dot(du, bu, narrow))
    factor_shares += tl.program_id(1).to(tl.int64) * 3 * width * RANK
    store(factor_shares, columns, ranks, RANK, width, RANK, scale * of_bg)
    store(factor_shares + width * RANK, columns, ranks, RANK, width, RANK, scale * of_bu)
    store(factor_shares + 2 * width * RANK, ranks, columns, width, RANK, width, (scale * of_ad).T)


def plan(
    dy: Tensor,
    dlow_down: Tensor,
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float,
    wide: bool,
) -> str | None:
    return why_not(gate, a_down)


def launch(
    dy: torch.Tensor,
    dlow_down: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    low: torch.Tensor,
    b_gate: torch.Tensor,
    b_up: torch.Tensor,
    a_down: torch.Tensor,
    scale: float,
    wide: bool,
    grad_gate: torch.Tensor,
    grad_up: torch.Tensor,
    grad_low: torch.Tensor,
    grad_factors: torch.Tensor,
) -> None:
    if not gate.numel():
        grad_low.zero_()
        grad_factors.zero_()
        return
    (tokens, width), rank = gate.shape, a_down.shape[0]
    tiles = tiling(gate, rank)
    blocks = -(-width // tiles.columns)
    spans, span = split(tokens, tiles.rows, blocks, gate.device)
    low_shares = low.new_empty((blocks, *low.shape))
    factor_shares = grad_factors.new_empty((spans, *grad_factors.shape))
    given = (dy, dlow_down, gate, up, low, b_gate, b_up, a_down)
    tensors = (*given, grad_gate, grad_up, low_shares, factor_shares)
    _differentiate[blocks, spans](*tensors, scale, tokens, width, span, rank, *tiles, num_warps=8)
    torch.sum(low_shares, 0, out=grad_low)
    torch.sum(factor_shares, 0, out=grad_factors)
