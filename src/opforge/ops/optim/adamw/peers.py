"""Other implementations, for opforge bench."""

from typing import Any

import torch
from torch.optim.adamw import adamw


def fused(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    exp_avgs: list[torch.Tensor],
    exp_avg_sqs: list[torch.Tensor],
    step: int,
    *rates: Any,
) -> None:
    steps = list(torch.full((len(params),), step - 1.0, device=params[0].device))
    named = dict(zip(("lr", "beta1", "beta2", "eps", "weight_decay"), rates, strict=False))
    state = params, grads, exp_avgs, exp_avg_sqs
    adamw(*state, [], steps, fused=True, amsgrad=False, maximize=False, **named)
