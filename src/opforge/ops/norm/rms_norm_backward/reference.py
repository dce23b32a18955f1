import torch


def rms_norm_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide, grad = x.to(dtype), dy.to(dtype)
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    normed, weighted = wide * scale, grad * (offset + weight.to(dtype))
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * normed).sum_to_size(weight.shape).to(x.dtype)
