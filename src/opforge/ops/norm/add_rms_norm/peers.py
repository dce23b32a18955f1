"""Other implementations, for opforge bench."""

from typing import Any

import torch


def liger(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float,
    round_first: bool,
) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    casting = "llama" if round_first else "gemma"
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, eps, offset, casting)
