"""Other implementations, for opforge bench."""

from typing import Any

import torch


def liger(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
    unsqueeze_dim: int,
    partial: bool,
) -> Any:
    from liger_kernel.ops.rope import LigerRopeFunction

    if interleaved:
        raise NotImplementedError("it has no interleaved layout")
    if partial:
        raise NotImplementedError("it rotates every column")
    if unsqueeze_dim == 1:
        return LigerRopeFunction.apply(q, k, cos, sin)
    q, k = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)
