import torch


def sample(
    logits: torch.Tensor,
    uniform: torch.Tensor | None,
    seen: torch.Tensor | None,
    banned: torch.Tensor | None,
    repetition_penalty: float,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> torch.Tensor:
    scores = penalised(logits, seen, banned, repetition_penalty)
    if uniform is None:
        return scores.argmax(1)
    weights = weights_of(scores / temperature, top_k, top_p, min_p)
    sums = weights.cumsum(1)
    kept = weights > 0
    passed = kept & (sums > uniform[:, None] * sums[:, -1:])
    ids = torch.arange(logits.shape[1], device=logits.device)
    last = (ids * kept).amax(1, keepdim=True)  # Rounding may carry the draw past every class.
    return ids.where(passed, last).amin(1)


def penalised(
    logits: torch.Tensor, seen: torch.Tensor | None, banned: torch.Tensor | None, penalty: float
) -> torch.Tensor:
    if seen is not None:
        logits = torch.where(logits < 0, logits * penalty, logits / penalty).where(seen, logits)
    if banned is None:
        return logits
    classes = logits.shape[1]
    ids = banned.where((banned >= 0) & (banned < classes), classes)
    out = logits.new_zeros(classes + 1, dtype=torch.bool).index_fill(0, ids, True)
    return logits.masked_fill(out[:classes], -torch.inf)


def weights_of(scores: torch.Tensor, top_k: int, top_p: float, min_p: float) -> torch.Tensor:
    """Each class's probability over the best one's, or zero if it is cut."""
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    if 0 < top_k < scores.shape[1]:
        weights = weights.where(scores >= scores.topk(top_k).values[:, -1:], 0)
    if top_p < 1:
        ranked, order = scores.sort(dim=1, descending=True)
        sums = weights.gather(1, order).cumsum(1)
        last = (sums[:, :-1] < top_p * sums[:, -1:]).sum(1, keepdim=True)
        weights = weights.where(scores >= ranked.gather(1, last), 0)
    return weights.where(weights >= min_p, 0)
