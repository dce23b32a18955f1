"""What the Triton kernels of lora_swiglu and its backward pass share."""

import functools
import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opforge import Tensor

from ..single_precision import too_precise

MAX_RANK = 64
"""The kernels hold their share of each factor's gradient in registers."""


@triton.jit
def load(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: int, height: int, width: int
) -> tl.tensor:
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(base + rows[:, None].to(tl.int64) * stride + columns[None, :], inside, 0.0)


@triton.jit
def store(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: int,
    height: int,
    width: int,
    tile: tl.tensor,
) -> None:
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(base + rows[:, None].to(tl.int64) * stride + columns[None, :], tile, inside)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x))


def why_not(gate: Tensor, a_down: Tensor) -> str | None:
    if reason := too_precise(gate):
        return reason
    return f"takes a rank of at most {MAX_RANK}" if a_down.shape[0] > MAX_RANK else None


class Tiling(NamedTuple):
    padded: int
    """The rank as a product needs it: a power of two, and at least 16."""
    rows: int
    columns: int
    stages: int


def tiling(gate: torch.Tensor, rank: int) -> Tiling:
    """The large tiles were chosen on an H100, and need its shared memory."""
    padded = max(16, 1 << (rank - 1).bit_length())
    if gate.itemsize == 2 and padded <= 32 and _resources(gate.device)[1] >= 227 * 1024:
        return Tiling(padded, 128, 64, 3)
    return Tiling(padded, 32, 32, 1)


def split(size: int, step: int, blocks: int, device: torch.device) -> tuple[int, int]:
    """The number and length of spans that cover the size, each taken by `blocks` programs.

    It is the fewest that keep the device nine tenths busy, at one program for each processor.
    """
    parts = _parts(blocks, _resources(device)[0])
    span = -(-size // (step * parts)) * step
    return -(-size // span), span


@functools.lru_cache(256)
def _parts(blocks: int, processors: int) -> int:
    return next(
        parts
        for parts in itertools.count(1)
        if blocks * parts >= 0.9 * processors * -(-blocks * parts // processors)
    )


@functools.cache
def _resources(device: torch.device) -> tuple[int, int]:
    """Its multiprocessors, and the bytes of shared memory that a program may have."""
    if device.type != "cuda":
        return 4, 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, getattr(properties, "shared_memory_per_block_optin", 0)
