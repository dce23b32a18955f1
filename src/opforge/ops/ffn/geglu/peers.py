"""Other implementations, for opforge bench."""

from typing import Any

import torch


def liger(gate: torch.Tensor, up: torch.Tensor, approximate: str) -> Any:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    if approximate != "tanh":
        raise NotImplementedError("it has only the tanh form")
    return LigerGELUMulFunction.apply(gate, up)
