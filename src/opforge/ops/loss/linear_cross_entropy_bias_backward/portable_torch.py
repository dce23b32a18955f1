"""Chunks in plain PyTorch, for any device."""

from functools import partial

from ..cross_entropy_chunks import backward
from ..cross_entropy_torch import differentiate

launch = partial(backward, differentiate)
