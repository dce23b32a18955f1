from typing import Any

import torch


def unquantized(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *_: Any, **__: Any
) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight, bias)
