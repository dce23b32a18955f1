from typing import Any

import torch

from ..plain import gradients


def linear_cross_entropy_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return gradients(*arguments)[:2]
