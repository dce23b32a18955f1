"""The backward passes: they scale precomputed gradients, or else compute the logits again.

They do that a chunk of classes at a time, which writes each row of the weight's gradient once.
"""

from collections.abc import Iterator

import torch

from .chunks import Head, Passes, Slopes, add_product, padded
from .contract import Saved, split_saved

CHUNK_LOGITS = 8192 * 3968
"""62 MiB in 16 bits. On an H100, chunks of twice this size are no faster."""
MIN_CHUNK_CLASSES, MAX_CHUNK_CLASSES = 1024, 8192


def cross_entropy(
    passes: Passes,
    dloss: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    precomputed: str,
    *gradients: torch.Tensor,
) -> None:
    head = Head.of(hidden, weight, target, ignore_index, bias, scale, soft_cap)
    saved = split_saved(normaliser.detach().to(head.wide), hidden, weight, bias, precomputed)
    if precomputed != "none":
        _scale(passes, head, saved, dloss.detach(), reduction, *gradients)
        return
    terms = z_loss, 1 - label_smoothing, label_smoothing / len(weight)
    slopes = Slopes(saved.normaliser, head.upstream(dloss, reduction) * scale, *terms)
    _recompute(passes, head, slopes, *gradients)


def log_probs(
    passes: Passes,
    grad_log_probs: torch.Tensor,
    grad_entropy: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    entropy: torch.Tensor,
    ignore_index: int,
    frozen_weight: bool,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    *gradients: torch.Tensor,
) -> None:
    head = Head.of(hidden, weight, target, ignore_index, bias, scale, soft_cap)
    slopes = Slopes(
        normaliser.detach().view(-1).to(head.wide),
        head.upstream(grad_log_probs, "none") * -scale,
        entropy=entropy.detach().view(-1).to(head.wide),
        entropy_upstream=head.upstream(grad_entropy, "none") * scale,
    )
    _recompute(passes, head, slopes, *gradients)


def _scale(
    passes: Passes,
    head: Head,
    saved: Saved,
    dloss: torch.Tensor,
    reduction: str,
    *gradients: torch.Tensor,
) -> None:
    if reduction == "none":
        out = gradients[0].view(head.hidden.shape)
        torch.mul(saved.grad_hidden, head.upstream(dloss, reduction)[:, None], out=out)
        return
    factor = (dloss / head.kept.sum().clamp_(min=1) if reduction == "mean" else dloss).to(head.wide)
    for unscaled, out in zip(saved[1:], gradients, strict=False):
        if out.numel():
            passes.multiply(unscaled.view(-1), factor, out.view(-1))


def _recompute(
    passes: Passes,
    head: Head,
    slopes: Slopes,
    grad_hidden: torch.Tensor,
    grad_weight: torch.Tensor,
    grad_bias: torch.Tensor | None = None,
) -> None:
    """A frozen weight's gradient has no rows."""
    hidden, classes = head.hidden, len(head.weight)
    grad_hidden = grad_hidden.view(hidden.shape)
    total, lent_from = _accumulator(grad_hidden, grad_weight)
    step = CHUNK_LOGITS // max(len(hidden), 1) // 128 * 128
    step = min(max(step, MIN_CHUNK_CLASSES), MAX_CHUNK_CLASSES, padded(classes))
    buffer = hidden.new_empty(len(hidden), step)

    def gradients(start: int) -> Iterator[tuple[slice, torch.Tensor]]:
        for first in range(start, classes, step):
            own = slice(first, min(first + step, classes))
            passes.differentiate(chunk := head.chunk(slice(None), own, buffer), slopes)
            yield own, chunk.products

    postponed = []
    for own, slope in gradients(0):
        if grad_bias is not None:
            torch.mm(hidden.new_ones(1, len(hidden)), slope, out=grad_bias[None, own])
        add_product(total, slope, head.weight[own], keep=own.start > 0)
        if own.stop <= lent_from:
            torch.mm(slope.T, hidden, out=grad_weight[own])
        elif len(grad_weight):
            postponed.append(own.start)
    grad_hidden.copy_(total)
    for own, slope in gradients(min(postponed, default=classes)):
        torch.mm(slope.T, hidden, out=grad_weight[own])


def _accumulator(grad_hidden: torch.Tensor, grad_weight: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Where to add up hidden's gradient in float32, and the first row of grad_weight that it uses.

    It borrows the last rows when they are few enough that computing their logits once more costs
    little. The backward pass then needs only its results and one chunk.
    """
    classes, width = grad_weight.shape
    if grad_hidden.element_size() >= 4:
        return grad_hidden, classes
    rows = 2 * len(grad_hidden)
    if not 0 < rows <= classes // 4 or width == 0:
        return torch.empty_like(grad_hidden, dtype=torch.float32), classes
    first = (classes - rows) // 8 * 8  # Aligned to 16 bytes for any width.
    borrowed = grad_weight[first : first + rows].view(-1).view(torch.float32)
    return borrowed.view(grad_hidden.shape), first
