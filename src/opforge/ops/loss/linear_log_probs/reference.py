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
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    logits, kept = logits_of(hidden, weight, bias, scale, soft_cap), target != ignore_index
    picked = logits.log_softmax(-1).gather(-1, target.long().where(kept, 0)[..., None])[..., 0]
    entropy = entropy_of(logits).where(kept, 0) if with_entropy else logits.new_zeros(0)
    correct = (logits.argmax(-1) == target) & kept if with_accuracy else kept.new_zeros(0)
    return (
        reduced(picked.where(kept, 0), kept, reduction),
        entropy if reduction == "none" else entropy.detach(),
        correct,
        saved(logits, hidden, weight, target, ignore_index, bias, scale, soft_cap, precompute),
    )
