"""The pass over a chunk of logits for the commonest loss: no bias, cap, smoothing or statistics.

It needs a third of the general kernel's instructions, which otherwise take as long as the memory.
"""

import torch
import triton
import triton.language as tl

from ..triton_portable import steps
from .chunks import Chunk, Slopes, Summary, padded

TILE = {"BLOCK": 32768, "STAGES": 1, "num_warps": 16 if torch.version.hip else 32}
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["target", "normalisers", "picked", "upstream"])
def _pass(
    products: tl.tensor,
    stride: int,
    classes: int,
    scale: float,
    target: tl.tensor,
    normalisers: tl.tensor,
    picked: tl.tensor,
    upstream: tl.tensor,
    z_loss: float,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    products += token.to(tl.int64) * stride
    chosen = tl.load(target + token)
    is_class = (chosen >= 0) & (chosen < classes)
    own = tl.load(products + chosen, is_class, float("nan")).to(tl.float32) * scale

    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    largest = tl.full((BLOCK // 8,), -3e38, tl.float32)  # Finite, in case every class is masked.
    sums, unit = tl.zeros((BLOCK // 8,), tl.float32), scale * LOG2_E
    for start in steps(0, classes, BLOCK, num_stages=STAGES):
        columns = start + offsets
        values = tl.load(products + columns, columns < classes, float("-inf")).to(tl.float32)
        risen = tl.maximum(largest, tl.max(values, 1))
        sums *= tl.exp2((largest - risen) * unit)
        sums += tl.sum(tl.exp2((values - risen[:, None]) * unit), 1)
        largest = risen
    top = tl.max(largest)
    logarithm = tl.log2(tl.sum(sums * tl.exp2((largest - top) * unit)))
    normaliser = top * scale + logarithm / LOG2_E
    tl.store(normalisers + token, normaliser)
    tl.store(picked + token, own)
    tl.debug_barrier()  # Every thread has read the target's product before one overwrites it.

    share = tl.load(upstream + token)
    growth = (1 + 2 * z_loss * normaliser) * tl.exp2(-logarithm) * share
    at_target = tl.exp(own - top * scale) * growth - share
    blocks = tl.cdiv(classes, BLOCK)
    for block in steps(0, blocks, num_stages=STAGES):  # What was read last is likeliest cached.
        places = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        here = places < classes
        again = tl.load(products + places, here, eviction_policy="evict_first").to(tl.float32)
        slope = tl.exp2((again - top) * unit) * growth
        tl.store(products + places, slope, here, eviction_policy="evict_first")
    tl.debug_barrier()
    tl.store(products + chosen, at_target, is_class)


def takes(chunk: Chunk, summary: Summary) -> bool:
    terms = chunk.bias, chunk.soft_cap, summary.total, summary.entropy, summary.correct
    classes = chunk.products.shape[1]
    return all(each is None for each in terms) and chunk.scale > 0 and classes == padded(classes)


def summarise(chunk: Chunk, summary: Summary, slopes: Slopes) -> None:
    tokens, classes = chunk.products.shape
    _pass[(tokens,)](
        *(chunk.products, chunk.products.stride(0), classes, float(chunk.scale), chunk.target),
        *(summary.normaliser, summary.picked, slopes.upstream, float(slopes.z_loss)),
        **TILE,
    )
