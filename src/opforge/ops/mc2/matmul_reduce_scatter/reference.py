import torch

from ..groups import summed


def matmul_reduce_scatter(
    a: torch.Tensor, b: torch.Tensor, group: str | None, rows: list[int], rank: int
) -> torch.Tensor:
    return summed(a @ b, group).narrow(0, sum(rows[:rank]), rows[rank])
