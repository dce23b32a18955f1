"""The passes over a chunk of logits, in plain PyTorch."""

import torch

from .cross_entropy_chunks import Chunk, Slopes, Sums


def absorb(chunk: Chunk, target: torch.Tensor, sums: Sums) -> None:
    logits = _before_cap(chunk, sums.normaliser.dtype)
    if chunk.soft_cap is not None:
        logits.tanh_().mul_(chunk.soft_cap)
    column, is_here = _target_column(chunk, target)
    torch.where(is_here[:, 0], logits.gather(1, column)[:, 0], sums.picked, out=sums.picked)
    if sums.total is not None:
        sums.total.add_(logits.sum(1))
    # A chunk of masked classes has no largest logit to subtract.
    largest = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)
    here = logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest
    torch.logaddexp(sums.normaliser, here, out=sums.normaliser)


def differentiate(chunk: Chunk, target: torch.Tensor, slopes: Slopes) -> None:
    logits = _before_cap(chunk, slopes.normaliser.dtype)
    squashed = None
    if chunk.soft_cap is not None:
        squashed = logits.tanh_()
        logits = squashed * chunk.soft_cap
    slope = logits.sub_(slopes.normaliser[:, None]).exp_()
    if slopes.growth is not None:
        slope.mul_(slopes.growth[:, None])
    if slopes.on_all:
        slope.sub_(slopes.on_all)
    column, is_here = _target_column(chunk, target)
    slope.scatter_add_(1, column, is_here.to(slope.dtype) * -slopes.on_target)
    if squashed is not None:
        torch.ops.aten.tanh_backward(slope, squashed, grad_input=slope)
    torch.mul(slope, slopes.upstream[:, None] * chunk.scale, out=chunk.products)


def _before_cap(chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
    """The logits, or the argument of a soft cap's tanh. They may share the products' memory."""
    wide = chunk.products.to(dtype)
    if chunk.bias is not None:
        wide.add_(chunk.bias.to(dtype))
    factor = chunk.scale / (chunk.soft_cap or 1)
    return wide if factor == 1 else wide.mul_(factor)


def _target_column(chunk: Chunk, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The chunk's column that is nearest to each target, and whether it is the target."""
    column = (target - chunk.first).long()[:, None]
    nearest = column.clamp(0, chunk.products.shape[1] - 1)
    return nearest, nearest == column
