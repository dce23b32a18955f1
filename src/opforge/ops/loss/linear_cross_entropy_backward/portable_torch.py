"""Chunks in plain PyTorch, for any device."""

from functools import partial

from .. import backward, passes_torch

launch = partial(backward.cross_entropy, passes_torch)
