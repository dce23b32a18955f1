from typing import Any

import torch

from ..cross_entropy_plain import gradients


def linear_cross_entropy_backward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return gradients(*arguments)[:2]
