import torch

from ..scales import encode, peak_of, widened


def quantized_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    per_row: bool,
    grad_dtype: torch.dtype | None,
) -> torch.Tensor:
    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        """With the derivative of the identity."""
        wide = widened(tensor)
        codes, scale = encode(wide, peak_of(wide, per_row), dtype)
        return codes.to(wide.dtype) * scale + (tensor - tensor.detach())

    out = torch.nn.functional.linear(rounded(x), rounded(weight))
    return (out if bias is None else out + bias).to(x.dtype)
