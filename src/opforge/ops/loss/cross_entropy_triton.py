"""The passes over a chunk of logits, in Triton: one program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first"])
def _absorb(
    logits: tl.tensor,
    target: tl.tensor,
    first: int,
    normaliser: tl.tensor,
    picked: tl.tensor,
    stride: int,
    classes: int,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = logits + token.to(tl.int64) * stride
    values = tl.load(row + columns, columns < classes, float("-inf")).to(tl.float32)
    before = tl.load(normaliser + token)
    largest = tl.maximum(tl.max(values), before)
    total = tl.sum(tl.exp(values - largest)) + tl.exp(before - largest)
    tl.store(normaliser + token, largest + tl.log(total))
    column = tl.load(target + token) - first
    if (column >= 0) & (column < classes):
        tl.store(picked + token, tl.load(row + column).to(tl.float32))


@triton.jit(do_not_specialize=["first"])
def _differentiate(
    logits: tl.tensor,
    target: tl.tensor,
    first: int,
    normaliser: tl.tensor,
    scale: tl.tensor,
    stride: int,
    classes: int,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = logits + token.to(tl.int64) * stride + columns
    values = tl.load(row, columns < classes).to(tl.float32)
    chosen = columns == tl.load(target + token) - first
    slope = tl.exp(values - tl.load(normaliser + token)) - chosen.to(tl.float32)
    tl.store(row, slope * tl.load(scale + token), columns < classes)


def absorb(logits: torch.Tensor, *others: Any) -> None:
    _launch(_absorb, logits, *others)


def differentiate(logits: torch.Tensor, *others: Any) -> None:
    _launch(_differentiate, logits, *others)


def _launch(kernel: Any, logits: torch.Tensor, *others: Any) -> None:
    tokens, classes = logits.shape
    if tokens:
        block = triton.next_power_of_2(logits.stride(0))
        kernel[(tokens,)](logits, *others, logits.stride(0), classes, block)
