import torch

from ..swiglu.reference import swiglu


def linear_swiglu(
    x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    gate, up = x @ gate_weight.T, x @ up_weight.T
    return swiglu(gate, up), gate, up
