import torch


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
    loss = torch.nn.functional.cross_entropy(
        logits.reshape(-1, len(weight)),
        target.reshape(-1).long(),
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return loss.view(target.shape if reduction == "none" else ()), logits.detach().logsumexp(-1)
