"""Other implementations, for opforge bench."""

from typing import Any

import torch


def liger(gate: torch.Tensor, up: torch.Tensor) -> Any:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)
