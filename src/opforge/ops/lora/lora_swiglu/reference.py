import torch
from torch import Tensor


def lora_swiglu(
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    rank = a_down.shape[0]
    gate = gate + low[:, :rank] @ b_gate.T * scale
    up = up + low[:, rank:] @ b_up.T * scale
    out = torch.nn.functional.silu(gate) * up
    return out, out @ a_down.T * scale
