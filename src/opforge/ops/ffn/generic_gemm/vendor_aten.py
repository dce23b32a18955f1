"""The tuned GEMM that PyTorch carries (MKL, oneDNN or OpenBLAS), with the rest done in place."""

import torch

from ...products_cpu import operands

PLATFORMS = ("cpu",)
STRIDED = True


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
    left, right, total = operands(left, right, target)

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
