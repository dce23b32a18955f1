import torch

from opforge import Tensor

from ..rope_matrix_triton import rotate, why_not


def plan(dy: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> str | None:
    return why_not(dy)


def launch(*tensors: torch.Tensor) -> None:
    rotate(*tensors, backward=True)
