import torch

from ..groups import gathered
from ..shapes import grad_of_right


def matmul_reduce_scatter_backward(
    dy: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    group: str | None,
    rows: list[int],
    rank: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    whole = gathered(dy, group, rows, rank)
    return whole @ b.T, grad_of_right(a, whole)
