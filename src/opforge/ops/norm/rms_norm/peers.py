"""Other implementations, for opforge bench."""

from typing import Any

import torch


def builtin(
    x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float, round_first: bool
) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, offset + weight if offset else weight, eps)


def liger(
    x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float, round_first: bool
) -> Any:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps, offset, "llama" if round_first else "gemma")
