import functools

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ...single_precision import too_precise

STRIDED = True

_WORTH_SPECIALISING = 1 << 24
"""Products with fewer multiplications than this share one compiled kernel for each dtype."""


# Triton would pin a parameter annotated as int to 32 bits, and never specialise a stride of 1.
def _multiply(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_depth_stride: tl.tensor,
    b_depth_stride: tl.tensor,
    b_column_stride: tl.tensor,
    alpha: float,
    beta: float,
    has_bias: tl.tensor,
    activation: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    # Tiles go down bands of eight tile rows, so that neighbours find their operands in L2.
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    batch, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band, place = tile // (8 * across) * 8, tile % (8 * across)
    height = tl.minimum(down - band, 8)
    row = (band + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    step = tl.arange(0, DEPTH)

    # Tiles that overhang the output wrap round, which spares the loop two masks.
    a += batch.to(tl.int64) * a_batch_stride + row % rows * a_row_stride
    a += step[None, :].to(tl.int64) * a_depth_stride
    b += column % columns * b_column_stride + step[:, None].to(tl.int64) * b_depth_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, depth, DEPTH):
        left = tl.load(a, step[None, :] < depth - done, 0.0)
        right = tl.load(b, step[:, None] < depth - done, 0.0)
        if WIDEN:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += tl.cast(a_depth_stride, tl.int64) * DEPTH
        b += tl.cast(b_depth_stride, tl.int64) * DEPTH

    inside = (row < rows) & (column < columns)
    offsets = (batch.to(tl.int64) * rows + row) * columns + column
    total *= alpha
    if beta != 0:
        total += beta * tl.load(addend + offsets, inside).to(tl.float32)
    if has_bias != 0:
        total += tl.load(bias + column, column < columns).to(tl.float32)
    if activation == 1:
        total = tl.where(total < 0, 0.0, total)
    elif activation == 2:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        total *= tl.sigmoid(1.5957691216057308 * total * (1 + 0.044715 * total * total))
    tl.store(out + offsets, total, inside)


_specialised = triton.jit(_multiply)
_general = triton.jit(_multiply, do_not_specialize=range(17))


def plan(a: Tensor, *_: object) -> str | None:
    return too_precise(a)


@functools.cache
def _tiling(few_rows: bool, element_bytes: int, device: int) -> tuple[int, int, int, int, int]:
    """A tile's rows, columns and depth, then warps and stages. Tuned in bfloat16 on an H100."""
    room = triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]
    if few_rows:
        down, across, deep, warps = 16, 64, 256 // element_bytes, 4
    elif element_bytes == 2:
        down, across, deep, warps = 128, 256 if room >= 160 << 10 else 128, 64, 8
    else:
        down, across, deep, warps = 64, 64, 32, 4
    stages = room // ((down + across) * deep * element_bytes)
    return down, across, deep, warps, max(1, min(stages, 3))


def launch(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    activation: str | None,
    out: torch.Tensor,
) -> None:
    if not out.numel():
        return
    right = b.mT if trans_b else b
    depth, columns = right.shape
    rows = a.shape[-1] if trans_a else out.numel() // columns
    batches = out.numel() // (rows * columns)
    left = (a.mT if trans_a else a).reshape(batches, rows, depth)

    # Triton's interpreter can neither multiply bfloat16 nor loop to a bound that is not constant.
    interpreted = out.is_cpu
    kernel, tiling = _general, (32, 64, 32, 4, 2)
    if out.numel() * depth >= _WORTH_SPECIALISING and not interpreted:
        kernel, tiling = _specialised, _tiling(rows <= 32, out.itemsize, out.device.index)
    down, across, deep, warps, stages = tiling
    kernel[(batches * triton.cdiv(rows, down) * triton.cdiv(columns, across),)](
        left,
        right,
        out if bias is None else bias.contiguous(),
        out if addend is None else addend.contiguous(),
        out,
        *(rows, columns, tl.constexpr(depth) if interpreted else depth),
        *(*left.stride(), *right.stride()),
        *(alpha, 0.0 if addend is None else beta),
        *(int(bias is not None), (None, "relu", "gelu").index(activation)),
        *(down, across, deep, interpreted),
        num_warps=warps,
        num_stages=stages,
    )
