import torch

from ..plain import logits_of, reduced, saved


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    precompute: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits_of(hidden, weight, bias, scale, soft_cap)
    losses = torch.nn.functional.cross_entropy(
        logits.reshape(-1, len(weight)),
        target.reshape(-1).long(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    normaliser, kept = logits.logsumexp(-1), target != ignore_index
    if z_loss:
        losses = losses + z_loss * normaliser.where(kept, 0).square()
    call = hidden, weight, target, ignore_index, bias, scale, soft_cap, precompute
    return reduced(losses, kept, reduction), saved(logits, *call, label_smoothing, z_loss)
