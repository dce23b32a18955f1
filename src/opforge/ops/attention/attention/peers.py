"""Other implementations, for opforge bench."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def builtin(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> torch.Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
