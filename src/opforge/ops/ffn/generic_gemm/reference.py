import math

import torch


def generic_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    activation: str | None,
) -> torch.Tensor:
    left, right = a.mT if trans_a else a, b.mT if trans_b else b
    rows, (depth, columns) = math.prod(left.shape[:-1]), right.shape
    flat = left.reshape(rows, depth)
    if addend is not None:
        out = torch.addmm(addend.reshape(rows, columns), flat, right, beta=beta, alpha=alpha)
        out = out if bias is None else out + bias
    else:
        out = torch.addmm(a.new_zeros(()) if bias is None else bias, flat, right, alpha=alpha)
    if activation == "relu":
        out = out.relu()
    elif activation == "gelu":
        out = torch.nn.functional.gelu(out, approximate="tanh")
    return out.reshape(*left.shape[:-1], columns)
