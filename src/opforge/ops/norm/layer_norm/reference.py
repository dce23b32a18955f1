import torch


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weight, bias = (None if each is None else each.to(wide.dtype) for each in (weight, bias))
    # A shift changes nothing but the rounding error, which grows with the mean.
    near_zero = wide - wide.detach().mean(-1, keepdim=True)
    return torch.nn.functional.layer_norm(near_zero, x.shape[-1:], weight, bias, eps).to(x.dtype)
