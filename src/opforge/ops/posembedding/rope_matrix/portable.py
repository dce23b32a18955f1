import torch

from opforge import Tensor

from ..rope_matrix_triton import rotate, why_not


def plan(x: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> str | None:
    return why_not(x)


def launch(*tensors: torch.Tensor) -> None:
    rotate(*tensors, backward=False)
