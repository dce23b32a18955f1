"""Chunks in plain PyTorch, for any device."""

from functools import partial

from .. import forward, passes_torch

launch = partial(forward.log_probs, passes_torch)
