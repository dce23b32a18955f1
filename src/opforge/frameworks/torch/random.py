"""Seeds from PyTorch's generator, and the numbers that <opforge/philox.h> makes of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opforge.contract.signature import SEED_SHAPE

_WORD = 0xFFFFFFFF
_LIMIT = 2**62
"""Inductor draws an integer from a range whose width must fit in an int64."""


def draw_seed(leading: Any) -> Any:
    """A seed on the device of a call's leading argument, which has not been checked yet.

    This is one of PyTorch's own random operators, so whatever restores or replays the generator,
    as checkpointing, torch.compile and CUDA graphs do, does so for our kernel too.
    """
    first = leading[0] if isinstance(leading, (list, tuple)) and leading else leading
    if isinstance(first, torch.fx.Proxy):  # Its tracer would keep one seed as a constant.
        return first.tracer.create_proxy("call_function", draw_seed, (first,), {})
    device = first.device if isinstance(first, torch.Tensor) else None
    return torch.randint(_LIMIT, SEED_SHAPE, dtype=torch.int64, device=device)


def philox_uniform(seed: torch.Tensor, shape: Sequence[int], draw: int = 0) -> torch.Tensor:
    """For references: float32 in [0, 1), where element i is Philox.uniform(i / 4, draw)[i % 4]."""
    count = math.prod(shape)
    c, d = _halves(torch.arange((count + 3) // 4, device=seed.device))
    a, b = (half.expand_as(c) for half in _halves(seed[1] + draw))
    key_low, key_high = _halves(seed[0])
    for _ in range(10):
        # A product wraps round in int64, which keeps its 64 bits.
        first_low, first_high = _halves(a * 0xD2511F53)
        second_low, second_high = _halves(c * 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ key_low, second_low, first_high ^ d ^ key_high, first_low
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    words = torch.stack([a, b, c, d], dim=-1).flatten()[:count]
    return ((words >> 8).float() * 2**-24).view(tuple(shape))


def _halves(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return value & _WORD, (value >> 32) & _WORD
