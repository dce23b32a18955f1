import torch

from ..groups import group_slices


def grouped_matmul_backward(
    dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return torch.stack([x[group].T @ dy[group] for group in group_slices(offsets, len(x))])
