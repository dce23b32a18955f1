"""Other implementations, for opforge bench."""

import torch

from opforge.frameworks.torch import compat


def grouped_mm(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = compat.grouped_mm(x, weight, offs=offsets)
    return out
