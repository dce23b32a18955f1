import torch

from ..groups import gathered


def all_gather_matmul(
    a: torch.Tensor, b: torch.Tensor, group: str | None, rows: list[int], rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    whole = gathered(a, group, rows, rank)
    return whole @ b, whole
