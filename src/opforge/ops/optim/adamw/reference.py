import torch

import opforge


def adamw(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    exp_avgs: list[torch.Tensor],
    exp_avg_sqs: list[torch.Tensor],
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    grad_scale: torch.Tensor | None,
) -> None:
    if step < 1 or not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise opforge.Error("adamw: step counts from 1, and each beta must be in [0, 1)")
    wide = torch.promote_types(params[0].dtype, torch.float32)
    for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        scaled = grad.to(wide) if grad_scale is None else grad.to(wide) * grad_scale
        mean = beta1 * exp_avg.to(wide) + (1 - beta1) * scaled
        square = beta2 * exp_avg_sq.to(wide) + (1 - beta2) * scaled * scaled
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        param.copy_(param.to(wide) * (1 - lr * weight_decay) - lr * update)
        exp_avg.copy_(mean)
        exp_avg_sq.copy_(square)
