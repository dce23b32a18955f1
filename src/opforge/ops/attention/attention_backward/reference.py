import torch

from ..scores import by_group, masked_scores, scale_of


def attention_backward(
    dy: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scores, grad = masked_scores(q, k, causal, scale), by_group(dy, k)
    # A saved output has no gradient, so second derivatives reach q and k through this zero.
    again = scores.logsumexp(-1, keepdim=True)
    shares = (scores - by_group(logsumexp, k).detach()[..., None] - (again - again.detach())).exp()
    mean = (grad * by_group(out, k)).sum(-1, keepdim=True)
    grad_scores = shares * (grad @ by_group(v, k).mT - mean) * scale_of(q, scale)
    return (
        (grad_scores @ by_group(k, k)).flatten(1, 2).to(q.dtype),
        (grad_scores.mT @ by_group(q, k)).sum(2).to(q.dtype),
        (shares.mT @ grad).sum(2).to(q.dtype),
    )
