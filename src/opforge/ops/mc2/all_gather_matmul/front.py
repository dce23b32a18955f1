from collections.abc import Sequence
from typing import Any

import torch

from ..groups import describe, gathered, one_for_each_rank


def all_gather_matmul(
    op: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    group: Any = None,
    *,
    rows: Sequence[int] | None = None,
) -> Any:
    name, rank, size = describe(group)
    if rows is None:
        own = a.shape[0] if isinstance(a, torch.Tensor) and a.ndim else 0
        rows = [own] * size
        # Asking the others would make the host wait for an accelerator, and cannot be traced.
        if size > 1 and a.is_cpu and not torch.compiler.is_compiling():
            rows = gathered(torch.tensor([own]), name, [1] * size, rank).tolist()
    return op(a, b, name, one_for_each_rank(rows, size), rank)
