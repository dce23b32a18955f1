import torch


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float, round_first: bool
) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if round_first:
        normed = normed.to(x.dtype)
    if offset:
        weight = offset + weight.to(wide.dtype)
    return (weight * normed).to(x.dtype)
