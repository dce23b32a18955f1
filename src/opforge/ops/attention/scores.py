"""The plain PyTorch that the references of attention and its backward operator share."""

import torch


def by_group(tensor: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """[B, heads, ...] as [B, kv_heads, group, ...], in float32 or wider."""
    wide = tensor.to(torch.promote_types(k.dtype, torch.float32))
    return torch.unflatten(wide, 1, (k.shape[1], tensor.shape[1] // k.shape[1]))


def scale_of(q: torch.Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def masked_scores(
    q: torch.Tensor, k: torch.Tensor, causal: bool, scale: float | None
) -> torch.Tensor:
    """[B, kv_heads, group, S, keys]"""
    scores = by_group(q, k) @ by_group(k, k).mT * scale_of(q, scale)
    scores = scores.to(q.dtype).to(scores.dtype)  # Rounded, as in a model's eager attention.
    if not causal:
        return scores
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores.where(visible, -torch.inf)
