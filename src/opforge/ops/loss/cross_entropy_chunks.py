"""linear_cross_entropy and its backward, a chunk of classes at a time.

Chunks of classes, unlike chunks of tokens, keep every product large and write each row of the
weight's gradient once. The backward pass computes the logits again instead of keeping them.
"""

from collections.abc import Callable, Iterator

import torch

CHUNK_LOGITS = 8192 * 3968
"""62 MiB in 16 bits. On an H100, chunks of twice this size are no faster."""
MIN_CHUNK_CLASSES, MAX_CHUNK_CLASSES = 1024, 8192

Absorb = Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor, torch.Tensor], None]
"""(logits, target, first class, normaliser, picked): folds a chunk into the last two."""

Differentiate = Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor, torch.Tensor], None]
"""(logits, target, first class, normaliser, scale): overwrites the logits with their gradient."""


def forward(
    absorb: Absorb,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
    loss: torch.Tensor,
    normaliser: torch.Tensor,
) -> None:
    hidden, weight, target = _flattened(hidden, weight, target)
    kept = target != ignore_index
    normaliser = normaliser.view(-1).fill_(-torch.inf)
    picked = torch.full_like(normaliser, torch.nan)  # Stays so for a target out of range.
    for first, _, logits in _chunks(hidden, weight, 0):
        absorb(logits, target, first, normaliser, picked)
    losses = torch.where(kept, normaliser - picked, 0)
    if reduction == "none":
        loss.view(-1).copy_(losses)
    else:
        loss.copy_(losses.sum() / kept.sum() if reduction == "mean" else losses.sum())


def backward(
    differentiate: Differentiate,
    dloss: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    normaliser: torch.Tensor,
    ignore_index: int,
    reduction: str,
    frozen_weight: bool,
    grad_hidden: torch.Tensor,
    grad_weight: torch.Tensor,
) -> None:
    hidden, weight, target = _flattened(hidden, weight, target)
    kept = target != ignore_index
    dloss = dloss.detach().view(-1) / (kept.sum() if reduction == "mean" else 1)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    scale = torch.where(kept, dloss, 0).to(wide)
    grad_hidden, normaliser = grad_hidden.view(hidden.shape), normaliser.detach().view(-1).to(wide)
    total, lent_from = _accumulator(grad_hidden, grad_weight)

    def gradients(start: int) -> Iterator[tuple[slice, torch.Tensor]]:
        for first, last, logits in _chunks(hidden, weight, start):
            differentiate(logits, target, first, normaliser, scale)
            yield slice(first, last), logits

    postponed = []
    total.zero_()
    for classes, gradient in gradients(0):
        _add_product(total, gradient, weight[classes])
        if classes.stop <= lent_from:
            torch.mm(gradient.T, hidden, out=grad_weight[classes])
        elif not frozen_weight:
            postponed.append(classes.start)
    del gradient  # It holds the first loop's buffer.
    grad_hidden.copy_(total)
    if postponed:
        for classes, gradient in gradients(postponed[0]):
            torch.mm(gradient.T, hidden, out=grad_weight[classes])


def _flattened(
    hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return hidden.detach().view(target.numel(), weight.shape[1]), weight.detach(), target.view(-1)


def _chunks(
    hidden: torch.Tensor, weight: torch.Tensor, start: int
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Each range of classes from `start` on, with its logits, which share one buffer."""
    tokens, classes = len(hidden), len(weight)
    step = CHUNK_LOGITS // max(tokens, 1) // 128 * 128
    step = min(max(step, MIN_CHUNK_CLASSES), MAX_CHUNK_CLASSES, -(-classes // 8) * 8)
    buffer = hidden.new_empty(tokens, step)
    for first in range(start, classes, step):
        last = min(first + step, classes)
        yield first, last, torch.mm(hidden, weight[first:last].T, out=buffer[:, : last - first])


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


def _add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    if total.dtype != a.dtype and total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))
