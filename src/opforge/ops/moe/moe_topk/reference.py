import torch


def moe_topk(
    logits: torch.Tensor,
    k: int,
    normalize: bool,
    scoring: str,
    bias: torch.Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = wide.softmax(-1) if scoring == "softmax" else wide.sigmoid()
    biased = scores if bias is None else scores + bias.to(scores.dtype)
    if top_groups < groups:
        expert_ids = _best_of_groups(biased, k, groups, top_groups)
    else:  # Without a bias the logits have the scores' order, less the ties that rounding adds.
        expert_ids = _best(wide if bias is None else biased, k)

    weights = scores.gather(-1, expert_ids)
    if normalize and scoring == "sigmoid":
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    elif normalize:  # A bias can choose experts whose scores all underflow.
        weights = wide.gather(-1, expert_ids).softmax(-1).masked_fill(weights.isnan(), torch.nan)
    return (weights * scale).to(logits.dtype), expert_ids


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    # torch.topk leaves the order of ties open.
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _best_of_groups(scores: torch.Tensor, k: int, groups: int, top_groups: int) -> torch.Tensor:
    size = scores.shape[-1] // groups
    group_scores = scores.unflatten(-1, (groups, size)).topk(2).values.sum(-1)
    firsts = _best(group_scores, top_groups).sort().values * size
    allowed = (firsts[..., None] + torch.arange(size, device=scores.device)).flatten(-2)
    return allowed.gather(-1, _best(scores.gather(-1, allowed), k))
