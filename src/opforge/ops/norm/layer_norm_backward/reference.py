import torch


def layer_norm_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, ...]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide, grad = x.to(dtype), dy.to(dtype)
    centred = wide - wide.mean(-1, keepdim=True)
    centred = centred - centred.mean(-1, keepdim=True)  # What rounding a large mean left behind.
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    normed, weighted = centred * scale, grad if weight is None else grad * weight
    along_x = normed * (weighted * normed).mean(-1, keepdim=True)
    grad_x = scale * (weighted - weighted.mean(-1, keepdim=True) - along_x)
    # The new axis makes a sum of a single row a new tensor too.
    sums = (each[None].flatten(0, -2).sum(0) for each in (grad * normed, grad))
    return tuple(each.to(x.dtype) for each in (grad_x, *sums))
