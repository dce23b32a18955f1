import torch

from ..swiglu_recompute_backward.reference import swiglu_recompute_backward


def swiglu_linear_backward(
    dy: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return swiglu_recompute_backward(dy @ weight, gate, up)
