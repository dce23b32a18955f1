import torch

from ...index_checks import in_range


def moe_topk_backward(
    dy: torch.Tensor, logits: torch.Tensor, expert_ids: torch.Tensor, normalize: bool
) -> torch.Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    valid = in_range("expert_ids", expert_ids, logits.shape[-1])
    ids = expert_ids * valid
    if normalize:  # The weights are then a softmax over the chosen logits alone.
        weights = wide.gather(-1, ids).where(valid, -torch.inf).softmax(-1)
        shares = torch.zeros_like(wide).scatter_add(-1, ids, weights)
    else:
        shares = wide.softmax(-1)
        weights = shares.gather(-1, ids) * valid
    direct = torch.zeros_like(wide).scatter_add(-1, ids, weights * dy)
    return (direct - shares * direct.sum(-1, keepdim=True)).to(logits.dtype)
