import torch

from ..overlap import all_gather

STRIDED = True


def launch(
    dy: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    group: str | None,
    rows: list[int],
    rank: int,
    grad_a: torch.Tensor,
    grad_b: torch.Tensor,
) -> None:
    whole = dy.new_empty(len(a), *dy.shape[1:])
    all_gather(dy, b.T, group, rows, rank, grad_a, whole)
    torch.mm(a.flatten(0, -2).T, whole.flatten(0, -2), out=grad_b)
