"""Other ways to run the benchmarks' linear layer with GELU, for opforge bench."""

import torch
from torch.nn import functional

from opforge.frameworks.torch import compat


def gelu_linear(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, *_: object) -> torch.Tensor:
    return functional.gelu(functional.linear(a, b, bias), approximate="tanh")


def fused(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, *_: object) -> torch.Tensor:
    out: torch.Tensor = compat.addmm_activation(bias, a, b.mT, use_gelu=True)
    return out
