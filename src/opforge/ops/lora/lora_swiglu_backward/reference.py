import torch
from torch import Tensor

from ...ffn.swiglu_recompute_backward.reference import swiglu_recompute_backward


def lora_swiglu_backward(
    dy: Tensor,
    dlow_down: Tensor,
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float,
    wide: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    low_gate, low_up = low[:, : a_down.shape[0]], low[:, a_down.shape[0] :]
    grad_gate, grad_up, out = swiglu_recompute_backward(
        dy + dlow_down @ a_down * scale,
        gate + low_gate @ b_gate.T * scale,
        up + low_up @ b_up.T * scale,
    )
    grad_low = torch.cat((grad_gate @ b_gate, grad_up @ b_up), 1) * scale
    factors = (grad_gate.T @ low_gate, grad_up.T @ low_up, dlow_down.T @ out)
    flat = torch.stack([each.flatten() for each in factors]) * scale
    return grad_gate, grad_up, grad_low, flat.float() if wide else flat
