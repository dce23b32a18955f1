import torch

from opforge import Tensor

from ...triton_ascend import why_not
from ..rope_matrix_ascend import MAX_WIDTH, rotate

PLATFORMS = ("ascend",)


def plan(dy: Tensor, *others: Tensor) -> str | None:
    return why_not(dy, MAX_WIDTH)


def launch(*tensors: torch.Tensor) -> None:
    rotate(*tensors, backward=True)
