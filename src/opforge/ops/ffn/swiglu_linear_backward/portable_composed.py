"""PyTorch's product, and the library's backward pass of swiglu."""

from typing import Any

import torch

from opforge import ops


def swiglu_linear_backward(
    dy: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> Any:
    return ops.swiglu_recompute_backward(dy.detach() @ weight.detach(), gate.detach(), up.detach())
