import torch


def rope_matrix_backward(
    dy: torch.Tensor, matrix: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor
) -> torch.Tensor:
    return dy * cos + (dy * sin) @ matrix.T
