"""torch._scaled_mm, which is cuBLASLt or CUTLASS, with odd sizes padded to what it takes."""

import torch

from opforge import DType, Tensor, bfloat16, float8_e4m3fn, int8
from opforge.frameworks.torch import compat

PLATFORMS = ("cuda",)


def plan(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: DType,
    fast: bool,
) -> str | None:
    if a.dtype == int8:
        return "takes only FP8"
    if compat.scaled_mm is None:
        return "this PyTorch has no _scaled_mm"
    if torch.cuda.get_device_capability() < (8, 9):
        return "needs compute capability 8.9 or later"
    if float8_e4m3fn not in (a.dtype, b.dtype):
        return "needs a or b to be float8_e4m3fn"
    if (a_scale.ndim or b_scale.ndim) and (dtype != bfloat16 or b.dtype != float8_e4m3fn):
        return "with a scale for each row, needs b in float8_e4m3fn and a result in bfloat16"
    return None if a.numel and b.numel else "takes no empty matrix"


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> torch.Tensor:
    columns, depth = b.shape
    more_columns, more_depth = -columns % 16, -depth % 16
    left = _padded(a if a.ndim == 2 else a.reshape(-1, depth), 0, more_depth)
    right = (
        _padded(b, 0, more_depth, 0, more_columns) if more_columns else _padded(b, 0, more_depth)
    )
    if a_scale.ndim or b_scale.ndim:
        a_scale = _padded(a_scale.reshape(-1, 1).expand(len(left), 1), 0, 0)
        b_scale = _padded(b_scale.reshape(-1).expand(columns), 0, more_columns)[None]
    else:
        a_scale, b_scale = _padded(a_scale), _padded(b_scale)
    fused = None if bias is None or dtype is torch.float32 else _padded(bias, 0, more_columns)
    out: torch.Tensor = compat.scaled_mm(
        left, right.T, a_scale, b_scale, fused, out_dtype=dtype, use_fast_accum=fast
    )
    if more_columns:
        out = out[:, :columns].contiguous()
    if bias is not None and fused is None:
        out += bias
    return out if a.ndim == 2 else out.view(*a.shape[:-1], columns)


def _padded(tensor: torch.Tensor, *padding: int) -> torch.Tensor:
    """Dense, and aligned to 16 bytes."""
    if any(padding):
        return torch.nn.functional.pad(tensor, padding).contiguous()
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
