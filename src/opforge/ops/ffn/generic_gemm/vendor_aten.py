"""The tuned GEMM that PyTorch carries (MKL, oneDNN or OpenBLAS), with the rest done in place."""

import functools

import torch

PLATFORMS = ("cpu",)
STRIDED = True

_FEW_ROWS = 3
"""Up to this many, dot products along b's memory beat converting it (measured on AVX2)."""


@functools.cache
def _has_tuned_gemm(dtype: torch.dtype) -> bool:
    """A 16-bit product without the CPU's instructions for it runs in a plain loop."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return bool(supported and supported())


def launch(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    activation: str | None,
    out: torch.Tensor,
) -> None:
    if not out.numel():
        return
    target = out.view(-1, out.shape[-1])
    right = b.mT if trans_b else b
    left = (a.mT if trans_a else a).reshape(len(target), len(right))
    total = target
    if (len(target) > _FEW_ROWS or right.stride(0) != 1) and not _has_tuned_gemm(out.dtype):
        left, right = left.float(), right.float()
        total = torch.empty_like(target, dtype=torch.float32)

    if addend is not None:
        start = addend.reshape(total.shape).to(total.dtype)
        torch.addmm(start, left, right, beta=beta, alpha=alpha, out=total)
        if bias is not None:
            total.add_(bias)
    elif bias is not None:
        torch.addmm(bias.to(total.dtype), left, right, alpha=alpha, out=total)
    else:
        total.addmm_(left, right, beta=0, alpha=alpha)

    if activation == "relu":
        total.relu_()
    elif activation == "gelu":
        torch.ops.aten.gelu_.default(total, approximate="tanh")
    if total is not target:
        target.copy_(total)
