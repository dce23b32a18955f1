import torch

from ..rms_norm_backward.reference import rms_norm_backward


def add_rms_norm_backward(
    dy: torch.Tensor,
    dx: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    grad_x, grad_weight = rms_norm_backward(dy, x, weight, eps, offset)
    return grad_x + dx, grad_weight
