"""The passes over a chunk of logits, in Triton: one program for each token.

They wait on memory, so a term that a call does not use is skipped by a branch, and one compiled
kernel serves every size and term. Where a tensor is absent, another stands in and is not touched.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ..single_precision import too_precise
from ..triton_portable import steps
from .chunks import Chunk, Slopes, Summary, padded

WHOLE_ROWS = {"BLOCK": 16384, "num_warps": 16 if torch.version.hip else 32}
"""Few rows are in flight at once, so the second reading of one comes from the L2 cache."""
PART_ROWS = {"BLOCK": 4096, "num_warps": 8}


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
def _logits(row: tl.tuple, columns: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and their slope by the scaled products."""
    products, bias, has_bias, factor, soft_cap = row
    values = tl.load(products + columns, mask, 0).to(tl.float32)
    if has_bias:
        values += tl.load(bias + columns, mask, 0)
    values *= factor
    slope = tl.full(values.shape, 1, tl.float32)
    if soft_cap > 0:
        squashed = _tanh(values)
        values, slope = soft_cap * squashed, 1 - squashed * squashed
    return values, slope


@triton.jit
def _summary(
    row: tl.tuple,
    classes: int,
    room: int,
    chosen: tl.tensor,
    smooths: int,
    STATISTICS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each thread keeps running figures of its own columns, and they meet only at the end."""
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    largest = tl.full((BLOCK // 8,), -1e30, tl.float32)  # Finite, in case every class is masked.
    before_chosen = tl.full((BLOCK // 8,), float("-inf"), tl.float32)
    exponentials = tl.zeros((BLOCK // 8,), tl.float32)
    weighted, total = exponentials, exponentials
    for start in steps(0, room, BLOCK):
        columns = start + offsets
        values, _ = _logits(row, columns, columns < room)
        if smooths:
            total += tl.sum(tl.where(columns < classes, values, 0), 1)
        values = tl.where(columns < classes, values, float("-inf"))
        risen = tl.maximum(largest, tl.max(values, 1))
        shifted, decay = values - risen[:, None], tl.exp(largest - risen)
        terms = tl.exp(shifted)
        if STATISTICS:
            weighted = decay * (weighted + exponentials * (largest - risen))
            weighted += tl.sum(terms * tl.maximum(shifted, -1e30), 1)
            earlier = tl.max(tl.where(columns < chosen, values, float("-inf")), 1)
            before_chosen = tl.maximum(before_chosen, earlier)
        largest, exponentials = risen, decay * exponentials + tl.sum(terms, 1)

    top = tl.max(largest)
    decay = tl.exp(largest - top)
    whole = tl.sum(decay * exponentials)
    entropy, rival = top, top
    if STATISTICS:
        mean = tl.sum(decay * (weighted + exponentials * (largest - top))) / whole
        entropy, rival = tl.log(whole) - mean, tl.max(before_chosen)
    return top + tl.log(whole), tl.sum(total), entropy, top, rival


_BY_TOKEN = ["target", "normalisers", "picked", "totals", "entropies", "correct", "upstream"]
_FLAGS = ["has_bias", "smooths", "differentiates", "has_entropy", "has_correct"]


@triton.jit(do_not_specialize=["classes", "first", *_FLAGS, *_BY_TOKEN, "entropy_upstream"])
def _pass(
    products: tl.tensor,
    stride: int,
    room: int,
    classes: int,
    first: int,
    bias: tl.tensor,
    factor: float,
    soft_cap: float,
    target: tl.tensor,
    normalisers: tl.tensor,
    picked: tl.tensor,
    totals: tl.tensor,
    entropies: tl.tensor,
    correct: tl.tensor,
    upstream: tl.tensor,
    entropy_upstream: tl.tensor,
    z_loss: float,
    on_target: float,
    on_all: float,
    has_bias: int,
    smooths: int,
    differentiates: int,
    has_entropy: int,
    has_correct: int,
    SUMMARISES: tl.constexpr,
    STATISTICS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    products += token.to(tl.int64) * stride
    row = (products, bias, has_bias, factor, soft_cap)
    chosen = tl.load(target + token) - first
    is_here = (chosen >= 0) & (chosen < classes)
    chosen = tl.where(is_here, chosen, -1).to(tl.int32)

    if SUMMARISES:
        own = tl.sum(_logits(row, chosen + tl.arange(0, 1), is_here)[0])
        normaliser, total, entropy, top, rival = _summary(
            row, classes, room, chosen, smooths, STATISTICS, BLOCK
        )
        tl.store(normalisers + token, normaliser)
        tl.store(picked + token, tl.where(is_here, own, float("nan")))
        tl.store(totals + token, total, smooths != 0)
        if STATISTICS:
            tl.store(entropies + token, entropy, has_entropy != 0)
            tl.store(correct + token, is_here & (own == top) & (own > rival), has_correct != 0)
        tl.debug_barrier()  # Every thread has read the target's product before one overwrites it.
    else:
        normaliser = tl.load(normalisers + token)

    if differentiates:
        growth, share = 1 + 2 * z_loss * normaliser, tl.load(upstream + token)
        blocks = tl.cdiv(room, BLOCK)
        for block in steps(0, blocks):  # Backwards: what was read last is likeliest to be cached.
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            values, through_cap = _logits(row, columns, columns < room)
            chances = tl.exp(values - normaliser)
            wanted = tl.where(columns == chosen, on_target + on_all, on_all)
            slope = (chances * growth - wanted) * share
            if STATISTICS and not SUMMARISES:
                surprise = tl.maximum(values - normaliser, -1e30) + tl.load(entropies + token)
                slope -= chances * surprise * tl.load(entropy_upstream + token)
            slope *= through_cap
            tl.store(products + columns, slope, columns < room, eviction_policy="evict_first")


@triton.jit
def _rescale(
    source: tl.tensor, factor: tl.tensor, out: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, at < count) * tl.load(factor), at < count)


def summarise(chunk: Chunk, summary: Summary, slopes: Slopes | None) -> None:
    statistics = summary.entropy is not None or summary.correct is not None
    _launch(chunk, summary, slopes, SUMMARISES=True, STATISTICS=statistics, **WHOLE_ROWS)


def differentiate(chunk: Chunk, slopes: Slopes) -> None:
    known = Summary(slopes.normaliser, slopes.normaliser, entropy=slopes.entropy)
    statistics = slopes.entropy is not None
    _launch(chunk, known, slopes, SUMMARISES=False, STATISTICS=statistics, **PART_ROWS)


def multiply(source: torch.Tensor, factor: torch.Tensor, out: torch.Tensor) -> None:
    if len(out) % 16 or source.data_ptr() % 16 or out.data_ptr() % 16:
        torch.mul(source, factor, out=out)  # Not worth another compilation.
    else:
        _rescale[(triton.cdiv(len(out), 2048),)](source, factor, out, len(out), 2048)


def why_not(hidden: Tensor) -> str | None:
    return too_precise(hidden)


def _launch(chunk: Chunk, summary: Summary, slopes: Slopes | None, **options: Any) -> None:
    (tokens, classes), absent = chunk.products.shape, summary.normaliser
    if not tokens:
        return
    given = slopes or Slopes(absent, absent)
    flags = chunk.bias, summary.total, slopes, summary.entropy, summary.correct
    _pass[(tokens,)](
        *(chunk.products, chunk.products.stride(0), padded(classes), classes, chunk.first),
        absent.new_empty(0) if chunk.bias is None else chunk.bias,
        *(chunk.scale / (chunk.soft_cap or 1), chunk.soft_cap or 0.0),
        *(chunk.target, summary.normaliser, summary.picked),
        *(absent if each is None else each for each in (summary.total, summary.entropy)),
        absent.view(torch.bool) if summary.correct is None else summary.correct,
        given.upstream,
        absent if given.entropy_upstream is None else given.entropy_upstream,
        *(float(given.z_loss), float(given.on_target), float(given.on_all)),
        *(int(each is not None) for each in flags),
        **options,
    )
