import torch

from ..plain import before_cap, following, logits_of, loss_slope, products


def linear_log_probs_backward(
    grad_log_probs: torch.Tensor,
    grad_entropy: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    entropy: torch.Tensor,
    ignore_index: int,
    frozen_weight: bool,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    rows, kept = hidden.reshape(target.numel(), weight.shape[1]), target != ignore_index
    logits = logits_of(rows, weight, bias, scale, soft_cap)
    normaliser = following(normaliser, logits.logsumexp(1))
    logs = (logits - normaliser).clamp(min=torch.finfo(logits.dtype).min)
    slope = loss_slope(logits, target, normaliser) * grad_log_probs.where(kept, 0).reshape(-1, 1)
    surprise = logs.exp() * (logs + entropy.reshape(-1, 1))
    slope = slope + surprise * grad_entropy.where(kept, 0).reshape(-1, 1)
    slope = before_cap(slope, logits, soft_cap) * -scale
    of_rows, of_weight, of_bias = products(slope, rows, weight, frozen_weight)
    return of_rows.view(hidden.shape), of_weight, None if bias is None else of_bias
