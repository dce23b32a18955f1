import torch


def rope_matrix(
    x: torch.Tensor, matrix: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor
) -> torch.Tensor:
    return x * cos + (x @ matrix) * sin
