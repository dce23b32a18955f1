"""One group's product on the CPU."""

import torch

from ..ffn.generic_gemm.vendor_aten import launch


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Unlike torch.mm, it stays fast on a CPU that has no instructions for a 16-bit dtype."""
    launch(a, b, None, None, False, False, 1.0, 1.0, None, out)
