import torch

from ..scores import by_group, masked_scores


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = masked_scores(q, k, causal, scale)
    out = scores.softmax(-1) @ by_group(v, k)
    return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1, 2)
