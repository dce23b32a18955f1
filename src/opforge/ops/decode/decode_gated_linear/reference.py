import torch
from torch.nn.functional import gelu, silu

from ...norm.rms_norm.reference import rms_norm
from ..linear_torch import products


def decode_gated_linear(
    x: torch.Tensor,
    gate_weight: torch.Tensor,
    up_weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    activation: str,
) -> torch.Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, offset, round_first)
    sums, height = products(x, (gate_weight, up_weight), bias, scales), gate_weight.shape[0]
    gate, up = sums[:, :height], sums[:, height:]
    if activation == "silu":
        return (silu(gate) * up).to(x.dtype)
    return (gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up).to(
        x.dtype
    )
