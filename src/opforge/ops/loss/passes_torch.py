"""The passes over a chunk of logits, in plain PyTorch."""

import torch

from .chunks import Chunk, Slopes, Summary


def summarise(chunk: Chunk, summary: Summary, slopes: Slopes | None) -> None:
    logits, squashed = _logits(chunk, summary.normaliser.dtype)
    column, is_here = _target_column(chunk)
    summary.picked.copy_(logits.gather(1, column).where(is_here, torch.nan)[:, 0])
    if summary.total is not None:
        torch.sum(logits, 1, out=summary.total)
    if summary.correct is not None:
        torch.eq(logits.argmax(1), chunk.target, out=summary.correct)
    largest = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    logits.sub_(largest)
    chances = logits.exp_() if summary.entropy is None else logits.exp()
    total = chances.sum(1, keepdim=True)
    torch.add(total.log()[:, 0], largest[:, 0], out=summary.normaliser)
    if summary.entropy is not None:
        mean = _finite(logits).mul_(chances).sum(1, keepdim=True) / total
        summary.entropy.copy_((total.log() - mean)[:, 0])
    if slopes is not None:
        _write_slopes(chunk, slopes, chances.div_(total), squashed)


def differentiate(chunk: Chunk, slopes: Slopes) -> None:
    logits, squashed = _logits(chunk, slopes.normaliser.dtype)
    logits.sub_(slopes.normaliser[:, None])
    if slopes.entropy is None or slopes.entropy_upstream is None:
        _write_slopes(chunk, slopes, logits.exp_(), squashed)
        return
    chances = logits.exp()
    of_entropy = _finite(logits).add_(slopes.entropy[:, None]).mul_(chances)
    _write_slopes(
        chunk, slopes, chances, squashed, of_entropy.mul_(-slopes.entropy_upstream[:, None])
    )


def multiply(source: torch.Tensor, factor: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(source, factor, out=out)


def _logits(chunk: Chunk, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits, and a soft cap's tanh. They may share the products' memory."""
    wide = chunk.products.to(dtype)
    if chunk.bias is not None:
        wide.add_(chunk.bias[: wide.shape[1]])
    if (factor := chunk.scale / (chunk.soft_cap or 1)) != 1:
        wide.mul_(factor)
    return (wide, None) if chunk.soft_cap is None else (wide.tanh_() * chunk.soft_cap, wide)


def _finite(logits: torch.Tensor) -> torch.Tensor:
    """So that a masked class adds zero to the entropy, and not NaN."""
    return logits.clamp_(min=torch.finfo(logits.dtype).min)


def _write_slopes(
    chunk: Chunk,
    slopes: Slopes,
    chances: torch.Tensor,
    squashed: torch.Tensor | None,
    of_entropy: torch.Tensor | None = None,
) -> None:
    slope = chances
    if slopes.z_loss:
        slope.mul_(1 + 2 * slopes.z_loss * slopes.normaliser[:, None])
    if slopes.on_all:
        slope.sub_(slopes.on_all)
    column, is_here = _target_column(chunk)
    slope.scatter_add_(1, column, is_here.to(slope.dtype) * -slopes.on_target)
    slope.mul_(slopes.upstream[:, None])
    if of_entropy is not None:
        slope.add_(of_entropy)
    if squashed is not None:
        torch.ops.aten.tanh_backward(slope, squashed, grad_input=slope)
    chunk.products.copy_(slope)


def _target_column(chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor]:
    """The chunk's column that is nearest to each target, and whether it is the target."""
    column = (chunk.target - chunk.first)[:, None]
    nearest = column.clamp(0, chunk.products.shape[1] - 1)
    return nearest, nearest == column
