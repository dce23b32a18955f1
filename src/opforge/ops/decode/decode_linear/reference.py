import torch

from ...norm.rms_norm.reference import rms_norm
from ..linear_torch import products


def decode_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight2: torch.Tensor | None,
    weight3: torch.Tensor | None,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, offset, round_first)
    weights = [each for each in (weight, weight2, weight3) if each is not None]
    sums = products(x, weights, bias, scales)
    if residual is not None:
        sums = sums + residual
    return sums.to(torch.promote_types(x.dtype, out_dtype or x.dtype))
