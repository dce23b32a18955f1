"""linear_cross_entropy and its backward, a chunk of classes at a time.

Chunks of classes, unlike chunks of tokens, keep every product large and write each row of the
weight's gradient once. The backward pass computes the logits again instead of keeping them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

CHUNK_LOGITS = 8192 * 3968
"""62 MiB in 16 bits. On an H100, chunks of twice this size are no faster."""
MIN_CHUNK_CLASSES, MAX_CHUNK_CLASSES = 1024, 8192


@dataclass(frozen=True)
class Chunk:
    """Some classes' share of hidden @ weight.T, and what turns it into logits."""

    products: torch.Tensor
    first: int
    weight: torch.Tensor
    bias: torch.Tensor | None
    """This and the weight are of these classes alone."""
    scale: float
    soft_cap: float | None

    @property
    def classes(self) -> slice:
        return slice(self.first, self.first + self.products.shape[1])


@dataclass(frozen=True)
class Sums:
    """What each token's loss needs of its logits, gathered over the chunks so far."""

    normaliser: torch.Tensor
    picked: torch.Tensor
    """The target's logit."""
    total: torch.Tensor | None
    """The sum of the logits, for label smoothing."""


@dataclass(frozen=True)
class Slopes:
    """A logit's gradient is upstream * (growth * softmax - on_target * is_target - on_all)."""

    normaliser: torch.Tensor
    upstream: torch.Tensor
    growth: torch.Tensor | None
    """None stands for one, which only z-loss changes."""
    on_target: float
    on_all: float


Absorb = Callable[[Chunk, torch.Tensor, Sums], None]
"""Folds a chunk into the sums, given the targets. It may overwrite the products."""

Differentiate = Callable[[Chunk, torch.Tensor, Slopes], None]
"""Overwrites a chunk's products with their gradient, given the targets."""


def forward(
    absorb: Absorb,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    loss: torch.Tensor,
    normaliser: torch.Tensor,
) -> None:
    hidden, weight, target = _flattened(hidden, weight, target)
    kept = target != ignore_index
    normaliser = normaliser.view(-1).fill_(-torch.inf)
    picked = torch.full_like(normaliser, torch.nan)  # Stays so for a target out of range.
    sums = Sums(normaliser, picked, torch.zeros_like(normaliser) if label_smoothing else None)
    for chunk in _chunks(hidden, weight, bias, scale, soft_cap):
        absorb(chunk, target, sums)

    losses = normaliser - picked
    if sums.total is not None:
        uniform = normaliser - sums.total / len(weight)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    if z_loss:
        losses.addcmul_(normaliser, normaliser, value=z_loss)
    losses = torch.where(kept, losses, 0)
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
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    label_smoothing: float,
    z_loss: float,
    grad_hidden: torch.Tensor,
    grad_weight: torch.Tensor,
    grad_bias: torch.Tensor | None = None,
) -> None:
    hidden, weight, target = _flattened(hidden, weight, target)
    kept = target != ignore_index
    dloss = dloss.detach().view(-1) / (kept.sum() if reduction == "mean" else 1)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    grad_hidden, normaliser = grad_hidden.view(hidden.shape), normaliser.detach().view(-1).to(wide)
    slopes = Slopes(
        normaliser,
        upstream=torch.where(kept, dloss, 0).to(wide),
        growth=1 + 2 * z_loss * normaliser if z_loss else None,
        on_target=1 - label_smoothing,
        on_all=label_smoothing / len(weight),
    )
    total, lent_from = _accumulator(grad_hidden, grad_weight)

    def gradients(start: int) -> Iterator[Chunk]:
        for chunk in _chunks(hidden, weight, bias, scale, soft_cap, start):
            differentiate(chunk, target, slopes)
            yield chunk

    postponed = []
    total.zero_()
    for chunk in gradients(0):
        if grad_bias is not None:  # On a GPU, torch.sum would take twice the chunk's memory.
            ones = hidden.new_ones(1, len(hidden))
            torch.mm(ones, chunk.products, out=grad_bias[None, chunk.classes])
        _add_product(total, chunk.products, chunk.weight)
        if chunk.classes.stop <= lent_from:
            torch.mm(chunk.products.T, hidden, out=grad_weight[chunk.classes])
        elif not frozen_weight:
            postponed.append(chunk.first)
    del chunk  # It holds the first loop's buffer.
    grad_hidden.copy_(total)
    if postponed:
        for chunk in gradients(postponed[0]):
            torch.mm(chunk.products.T, hidden, out=grad_weight[chunk.classes])


def _flattened(
    hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return hidden.detach().view(target.numel(), weight.shape[1]), weight.detach(), target.view(-1)


def _chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    start: int = 0,
) -> Iterator[Chunk]:
    """The classes from `start` on. Their products share one buffer."""
    tokens, classes = len(hidden), len(weight)
    step = CHUNK_LOGITS // max(tokens, 1) // 128 * 128
    step = min(max(step, MIN_CHUNK_CLASSES), MAX_CHUNK_CLASSES, -(-classes // 8) * 8)
    buffer = hidden.new_empty(tokens, step)
    for first, rows in zip(range(start, classes, step), weight[start:].split(step), strict=True):
        products = buffer if first + step <= classes else buffer[:, : classes - first]
        torch.mm(hidden, rows.T, out=products)
        own_bias = None if bias is None else bias.detach()[first : first + step]
        yield Chunk(products, first, rows, own_bias, scale, soft_cap)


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
