import torch

from ..plain import entropy_of, logits_of, reduced, saved


def linear_log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    with_entropy: bool,
    with_accuracy: bool,
    precompute: str,
) -> tuple[torch.Tensor | None, ...]:
    logits, kept = logits_of(hidden, weight, bias, scale, soft_cap), target != ignore_index
    picked = logits.log_softmax(-1).gather(-1, target.long().where(kept, 0)[..., None])[..., 0]
    entropy = None
    if with_entropy:
        entropy = entropy_of(logits if reduction == "none" else logits.detach()).where(kept, 0)
    correct = (logits.argmax(-1) == target) & kept if with_accuracy else None
    return (
        reduced(picked.where(kept, 0), kept, reduction),
        entropy,
        correct,
        saved(logits, hidden, weight, target, ignore_index, bias, scale, soft_cap, precompute),
    )
