import torch


def linear_cross_entropy_backward(
    dloss: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, target = hidden.reshape(target.numel(), weight.shape[1]), target.reshape(-1, 1)
    kept = target != ignore_index
    scale = torch.where(kept, dloss.reshape(-1, 1) / (kept.sum() if reduction == "mean" else 1), 0)
    logits = (rows @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
    # The normaliser arrives as a constant, and second derivatives need its slope.
    live = logits.logsumexp(1, keepdim=True)
    chances = (logits - (normaliser.reshape(-1, 1) + (live - live.detach()))).exp()
    chosen = target == torch.arange(len(weight), device=target.device)
    slope = ((chances - chosen.to(chances.dtype)) * scale).to(hidden.dtype)
    grad_weight = weight[:0].detach() if frozen_weight else slope.T @ rows
    return (slope @ weight).view(hidden.shape), grad_weight
