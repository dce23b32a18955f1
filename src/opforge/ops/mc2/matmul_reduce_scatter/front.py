from collections.abc import Sequence
from typing import Any

import torch

from ..groups import describe, one_for_each_rank


def matmul_reduce_scatter(
    op: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    group: Any = None,
    *,
    rows: Sequence[int] | None = None,
) -> Any:
    name, rank, size = describe(group)
    if rows is None:  # As torch.tensor_split cuts them.
        total = a.shape[0] if isinstance(a, torch.Tensor) and a.ndim else 0
        rows = [(total + size - 1 - owner) // size for owner in range(size)]
    return op(a, b, name, one_for_each_rank(rows, size), rank)
