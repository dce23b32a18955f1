import torch


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> torch.Tensor:
    sums = torch.nn.functional.linear(a.to(a_scale.dtype), b.to(a_scale.dtype))
    out = sums * a_scale * b_scale.flatten()
    return (out if bias is None else out + bias).to(dtype)
