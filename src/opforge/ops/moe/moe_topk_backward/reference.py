import torch

from ...index_checks import in_range


def moe_topk_backward(
    dy: torch.Tensor,
    logits: torch.Tensor,
    expert_ids: torch.Tensor,
    normalize: bool,
    scoring: str,
    scale: float,
) -> torch.Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    valid = in_range("expert_ids", expert_ids, logits.shape[-1])
    ids, dy = expert_ids * valid, dy.to(wide.dtype) * scale
    chosen = wide.gather(-1, ids).where(valid, -torch.inf)

    def spread(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(wide).scatter_add(-1, ids, values)

    if scoring == "sigmoid":
        weights = chosen.sigmoid()
        if normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            dy = dy - (weights * dy).sum(-1, keepdim=True)
        return spread(weights * dy * (-chosen).sigmoid()).to(logits.dtype)

    if normalize:  # The weights are then a softmax over the chosen logits alone.
        weights = chosen.softmax(-1)
        shares = spread(weights)
    else:
        shares = wide.softmax(-1)
        weights = shares.gather(-1, ids) * valid
    direct = spread(weights * dy)
    return (direct - shares * direct.sum(-1, keepdim=True)).to(logits.dtype)
