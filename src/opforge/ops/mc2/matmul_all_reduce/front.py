from typing import Any

import torch

from ..groups import describe


def matmul_all_reduce(op: Any, a: torch.Tensor, b: torch.Tensor, group: Any = None) -> Any:
    return op(a, b, describe(group)[0])
