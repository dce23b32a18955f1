"""Other implementations, for opforge bench."""

import torch


def builtin(tensors: list[torch.Tensor], per_tensor: bool) -> torch.Tensor:
    return torch.nn.utils.get_total_norm(tensors, foreach=True)
