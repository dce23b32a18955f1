"""The library's other operators, each of which chooses its own implementation."""

import torch

from opforge import ops


def quantized_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    per_row: bool,
    grad_dtype: torch.dtype | None,
) -> torch.Tensor:
    a, a_scale = ops.quantize(x.detach(), dtype, per_row)
    b, b_scale = ops.quantize(weight.detach(), dtype, per_row)
    return ops.scaled_matmul(a, b, a_scale, b_scale, bias, x.dtype)
