import torch

PLAIN_LOGITS = (-32.0, 56.0)
"""A row whose largest logit is in this range is not shifted. Its exponentials, their sum and its
reciprocal then all fit bfloat16 and float32, with room for the products that follow."""


def linear_cross_entropy_logits_backward(
    hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32)) * scale
    largest = logits.amax(1, keepdim=True)
    is_plain = (largest >= PLAIN_LOGITS[0]) & (largest < PLAIN_LOGITS[1])
    exponentials = (logits - torch.where(is_plain, 0, largest)).exp()
    total = exponentials.sum(1)
    is_target = torch.arange(len(weight), device=target.device) == target[:, None]
    slopes = exponentials - is_target * total[:, None]
    picked = torch.where(is_target.any(1), torch.where(is_target, logits, 0).sum(1), torch.nan)
    return slopes.to(hidden.dtype), total, logits.logsumexp(1), picked
