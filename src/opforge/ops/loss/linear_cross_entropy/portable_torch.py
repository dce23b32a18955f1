"""Chunks in plain PyTorch, for any device."""

from functools import partial

from .. import forward, passes_torch

launch = partial(forward.cross_entropy, passes_torch)
