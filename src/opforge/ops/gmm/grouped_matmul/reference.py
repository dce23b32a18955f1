import torch

from ..groups import group_slices


def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    groups = group_slices(offsets, len(x))
    products = [x[group] @ matrix for group, matrix in zip(groups, weight, strict=True)]
    return torch.cat([*products, x.new_zeros(len(x) - groups[-1].stop, weight.shape[2])])
