"""A tiled product with the scales and the bias in its epilogue. PyTorch has none such for int8."""

import torch
import triton
import triton.language as tl

from opforge import Tensor, int8

from ...triton_portable import MAX_STAGES, steps

_EXACT_DEPTH = 2**31 // 128**2
"""Sums of fewer int8 products than this cannot overflow int32."""


@triton.jit(do_not_specialize=["rows", "a_scale_stride", "b_scale_stride"])
def _multiply(
    a: tl.tensor,
    b: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    a_scale_stride: tl.tensor,
    b_scale_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    # Tiles go down bands of eight tile rows, so that neighbours find their operands in L2.
    band, place = (
        tl.program_id(0) // (8 * tl.cdiv(columns, COLUMNS)) * 8,
        tl.program_id(0) % (8 * tl.cdiv(columns, COLUMNS)),
    )
    height = tl.minimum(tl.cdiv(rows, ROWS) - band, 8)
    row = (band + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    step = tl.arange(0, DEPTH)
    a += (row % rows)[:, None] * depth + step[None, :]
    b += (column % columns)[None, :] * depth + step[:, None]
    total = tl.zeros((ROWS, COLUMNS), SUM)
    for done in steps(0, depth, DEPTH):
        left = tl.load(a + done, step[None, :] < depth - done, 0.0)
        right = tl.load(b + done, step[:, None] < depth - done, 0.0)
        total = tl.dot(
            left, right, total, max_num_imprecise_acc=None if FAST else DEPTH, out_dtype=SUM
        )

    result = total.to(tl.float32) * tl.load(a_scale + row % rows * a_scale_stride)[:, None]
    result *= tl.load(b_scale + column % columns * b_scale_stride)[None, :]
    if bias is not None:
        result += tl.load(bias + column % columns).to(tl.float32)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], result, inside)


def plan(a: Tensor, *_: object) -> str | None:
    if a.dtype == int8:
        return None if a.shape[-1] < _EXACT_DEPTH else f"sums fewer than {_EXACT_DEPTH} products"
    if (
        torch.version.cuda
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() >= (8, 9)
    ):
        return None
    return "multiplies FP8 only on NVIDIA GPUs of compute capability 8.9 or later"


def launch(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    out: torch.Tensor,
) -> None:
    if not out.numel():
        return
    columns, depth = b.shape
    rows = out.numel() // columns
    # 128 was the fastest of five tilings for int8 on an H100, but is slow to compile.
    down = across = deep = 128 if min(rows, columns) > 64 and depth % 16 == 0 else 64
    whole = a.dtype is torch.int8
    _multiply[(triton.cdiv(rows, down) * triton.cdiv(columns, across),)](
        *(a, b, a_scale, b_scale, bias, out, rows, columns),
        depth,
        *(min(a_scale.ndim, 1), min(b_scale.ndim, 1), down, across, deep),
        *(tl.int32 if whole else tl.float32, fast or whole),
        num_warps=4,
        num_stages=min(3, MAX_STAGES),
    )
