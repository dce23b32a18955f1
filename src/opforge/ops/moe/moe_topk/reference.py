import torch


def moe_topk(logits: torch.Tensor, k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # torch.topk leaves the order of ties open, and a softmax's rounding would make more of them.
    expert_ids = wide.argsort(dim=-1, descending=True, stable=True)[..., :k]
    weights = wide.softmax(-1).gather(-1, expert_ids)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), expert_ids
