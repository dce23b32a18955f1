import torch

from ..swiglu.reference import swiglu
from ..swiglu_backward.reference import swiglu_backward


def swiglu_recompute_backward(
    dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return *swiglu_backward(dy, gate, up), swiglu(gate, up)
