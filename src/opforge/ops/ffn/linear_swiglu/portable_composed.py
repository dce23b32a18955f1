"""PyTorch's products, and the library's swiglu, which chooses its own implementation."""

import torch

from opforge import ops


def linear_swiglu(
    x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    gate, up = (x.detach() @ weight.detach().T for weight in (gate_weight, up_weight))
    return ops.swiglu(gate, up), gate, up
