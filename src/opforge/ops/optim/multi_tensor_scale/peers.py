"""Other implementations, for opforge bench."""

import torch


def builtin(tensors: list[torch.Tensor], scale: torch.Tensor, found_inf: None) -> None:
    torch._foreach_mul_(tensors, scale.to(tensors[0].dtype))  # Else it takes a slow path.
