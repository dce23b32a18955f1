"""The logits and gradients with everything held at once, for the references."""

import torch


def logits_of(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
) -> torch.Tensor:
    logits = (rows @ weight.T).to(torch.promote_types(rows.dtype, torch.float32))
    if bias is not None:
        logits = logits + bias
    if scale != 1:
        logits = logits * scale
    return logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()


def gradients(
    dloss: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Of hidden, weight and bias."""
    rows, target = hidden.reshape(target.numel(), weight.shape[1]), target.reshape(-1, 1)
    kept = target != ignore_index
    upstream = dloss.reshape(-1, 1) / (kept.sum() if reduction == "mean" else 1)
    logits = logits_of(rows, weight, bias, scale, soft_cap)
    # The normaliser arrives as a constant, and second derivatives need its slope.
    live = logits.logsumexp(1, keepdim=True)
    normaliser = normaliser.reshape(-1, 1) + (live - live.detach())
    slope = (logits - normaliser).exp()
    if z_loss:
        slope = slope * (1 + 2 * z_loss * normaliser)
    chosen = (target == torch.arange(len(weight), device=target.device)).to(slope.dtype)
    slope = slope - ((1 - label_smoothing) * chosen + label_smoothing / len(weight))
    if soft_cap is not None:
        slope = slope * (1 - (logits / soft_cap).square())
    slope = (slope * (torch.where(kept, upstream, 0).to(slope.dtype) * scale)).to(hidden.dtype)
    grad_weight = weight[:0].detach() if frozen_weight else slope.T @ rows
    return (slope @ weight).view(hidden.shape), grad_weight, slope.sum(0)
