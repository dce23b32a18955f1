"""The passes over a chunk of logits, in Triton: one program for each token.

A term that the call does not use is passed as None, which compiles it out.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .cross_entropy_chunks import Chunk, Slopes, Sums


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, where most logits are, 1 - decay cancels, and the cap would magnify that error.
    square = x * x
    series = (62 / 2835 - 1382 / 155925 * square) * square - 17 / 315
    series = (series * square + 2 / 15) * square - 1 / 3
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    return tl.where(square < 0.16, x + x * square * series, tl.where(x < 0, -far, far))


@triton.jit
def _logits(
    row: tl.tensor,
    columns: tl.tensor,
    classes: int,
    bias: tl.tensor | None,
    factor: float | None,
    soft_cap: float | None,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and their slope by the scaled products."""
    values = tl.load(row + columns, columns < classes, 0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < classes, 0).to(tl.float32)
    if factor is not None:
        values *= factor
    slope = 1.0
    if soft_cap is not None:
        squashed = _tanh(values)
        values, slope = soft_cap * squashed, 1 - squashed * squashed
    return values, slope


@triton.jit(do_not_specialize=["first"])
def _absorb(
    products: tl.tensor,
    stride: int,
    classes: int,
    first: int,
    bias: tl.tensor | None,
    factor: float | None,
    soft_cap: float | None,
    target: tl.tensor,
    normaliser: tl.tensor,
    picked: tl.tensor,
    total: tl.tensor | None,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = products + token.to(tl.int64) * stride
    values, _ = _logits(row, columns, classes, bias, factor, soft_cap)
    if total is not None:
        here = tl.sum(tl.where(columns < classes, values, 0))
        tl.store(total + token, tl.load(total + token) + here)
    values = tl.where(columns < classes, values, float("-inf"))
    before = tl.load(normaliser + token)
    largest = tl.maximum(tl.max(values), before)
    largest = tl.where(largest == float("-inf"), 0, largest)  # Every class so far is masked.
    exponentials = tl.sum(tl.exp(values - largest)) + tl.exp(before - largest)
    tl.store(normaliser + token, largest + tl.log(exponentials))
    column = tl.load(target + token) - first
    if (column >= 0) & (column < classes):
        tl.store(picked + token, _logits(row, column, classes, bias, factor, soft_cap)[0])


@triton.jit(do_not_specialize=["first"])
def _differentiate(
    products: tl.tensor,
    stride: int,
    classes: int,
    first: int,
    bias: tl.tensor | None,
    factor: float | None,
    soft_cap: float | None,
    target: tl.tensor,
    normaliser: tl.tensor,
    upstream: tl.tensor,
    growth: tl.tensor | None,
    on_target: float,
    on_all: float,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = products + token.to(tl.int64) * stride
    values, through_cap = _logits(row, columns, classes, bias, factor, soft_cap)
    chances = tl.exp(values - tl.load(normaliser + token))
    if growth is not None:
        chances *= tl.load(growth + token)
    wanted = tl.where(columns == tl.load(target + token) - first, on_target + on_all, on_all)
    slope = (chances - wanted) * through_cap * (tl.load(upstream + token) * scale)
    tl.store(row + columns, slope, columns < classes)


def absorb(chunk: Chunk, target: torch.Tensor, sums: Sums) -> None:
    _launch(_absorb, chunk, target, sums.normaliser, sums.picked, sums.total)


def differentiate(chunk: Chunk, target: torch.Tensor, slopes: Slopes) -> None:
    by_token = target, slopes.normaliser, slopes.upstream, slopes.growth
    _launch(_differentiate, chunk, *by_token, slopes.on_target, slopes.on_all, chunk.scale)


def _launch(kernel: Any, chunk: Chunk, *others: Any) -> None:
    (tokens, classes), stride = chunk.products.shape, chunk.products.stride(0)
    factor = chunk.scale / (chunk.soft_cap or 1)
    terms = chunk.bias, None if factor == 1 else factor, chunk.soft_cap
    if tokens:
        block = triton.next_power_of_2(stride)
        kernel[(tokens,)](chunk.products, stride, classes, chunk.first, *terms, *others, block)
