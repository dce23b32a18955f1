"""When SwiGLU should run in the epilogues of the products around it, and not as its own pass."""

import functools

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.package import choice
from opforge.frameworks.torch import compat
from opforge.models.projections import inputs
from opforge.runtime import scope

MIN_TOKENS = 1024
"""On an H100 they then won at every width from 576 to 8192. Fewer leave large tiles part empty."""


def pay(x: Tensor, inner: int, dtype: torch.dtype) -> bool:
    """For an MLP whose input, or whose output's gradient, is x."""
    width = x.shape[-1]
    if x.numel() < MIN_TOKENS * width or (width | inner) % 8:
        return False
    if compat.dispatch_mode_active():  # Selective checkpointing looks for PyTorch's own products.
        return False
    policy = scope.current.get().policy_key
    return inputs.may_absorb("swiglu", x) and have_kernels(x.device, dtype, policy)


@functools.lru_cache(64)
def have_kernels(device: torch.device, dtype: torch.dtype, policy: bytes) -> bool:
    matrix = torch.empty(8, 8, dtype=dtype, device=device)
    return all(
        choice(operator, *[matrix] * count) == "vendor.cuda_hopper"
        for operator, count in ((ops.linear_swiglu, 3), (ops.swiglu_linear_backward, 4))
    )
