import torch

from ..groups import summed


def matmul_all_reduce(a: torch.Tensor, b: torch.Tensor, group: str | None) -> torch.Tensor:
    return summed(a @ b, group)
