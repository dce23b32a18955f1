"""Matrix products that stay fast on a CPU that has no instructions for a 16-bit dtype."""

import functools

import torch

_FEW_ROWS = 3
"""Up to this many, dot products along b's memory beat converting it (measured on AVX2)."""


@functools.cache
def has_tuned_gemm(dtype: torch.dtype) -> bool:
    """A 16-bit product without the CPU's instructions for it runs in a plain loop."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return bool(supported and supported())


def operands(
    left: torch.Tensor, right: torch.Tensor, out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The matrices to multiply, and where to put their product: these, or ones in float32."""
    if (len(out) > _FEW_ROWS or right.stride(0) != 1) and not has_tuned_gemm(out.dtype):
        return left.float(), right.float(), torch.empty_like(out, dtype=torch.float32)
    return left, right, out


def multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    if not out.numel():
        return
    left, right, total = operands(left, right, out)
    total.addmm_(left, right, beta=0)
    if total is not out:
        out.copy_(total)
