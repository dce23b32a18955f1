"""The forward passes, a chunk of tokens at a time.

Such a chunk has whole rows of logits, so their gradient is known while they are at hand. With
`precompute` it goes straight into the other two products, and the backward pass only scales.
"""

import torch

from opforge import Error

from . import in_epilogue
from .chunks import Head, Passes, Slopes, Summary, add_product, of_tokens, padded
from .contract import Saved, split_saved

CHUNK_TOKENS = {"none": 512, "hidden": 2048, "all": 4096}
"""On an H100, hidden's gradient needs 2048 rows to fill the device, and the weight's is read and
written again for each chunk."""
CPU_CHUNK_TOKENS = 256
MIN_CHUNK_LOGITS, MAX_CHUNK_LOGITS = 1 << 19, 5 << 27

LIFT = 256
"""Keeps small probabilities above float16's underflow, as a loss scale would, had it been known."""


def cross_entropy(
    passes: Passes,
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
    precompute: str,
    loss: torch.Tensor,
    kept_for_backward: torch.Tensor,
) -> None:
    _check_targets("linear_cross_entropy", target, ignore_index, len(weight))
    head = Head.of(hidden, weight, target, ignore_index, bias, scale, soft_cap)
    saved = split_saved(kept_for_backward, hidden, weight, bias, precompute)
    normaliser = saved.normaliser
    total = torch.empty_like(normaliser) if label_smoothing else None
    summary = Summary(normaliser, torch.empty_like(normaliser), total)
    terms = z_loss, 1 - label_smoothing, label_smoothing / len(weight)
    _summarise(passes, head, summary, saved, precompute, terms)

    losses = normaliser - summary.picked
    if total is not None:
        uniform = normaliser - total / len(weight)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    if z_loss:
        losses.addcmul_(normaliser, normaliser, value=z_loss)
    _reduce(losses, head.kept, reduction, loss)


def log_probs(
    passes: Passes,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    reduction: str,
    bias: torch.Tensor | None,
    scale: float,
    soft_cap: float | None,
    with_entropy: bool,
    with_accuracy: bool,
    precompute: str,
    out: torch.Tensor,
    entropy: torch.Tensor | None,
    correct: torch.Tensor | None,
    kept_for_backward: torch.Tensor,
) -> None:
    _check_targets("linear_log_probs", target, ignore_index, len(weight))
    head = Head.of(hidden, weight, target, ignore_index, bias, scale, soft_cap)
    saved = split_saved(kept_for_backward, hidden, weight, bias, precompute)
    summary = Summary(
        saved.normaliser,
        torch.empty_like(saved.normaliser),
        entropy=None if entropy is None else entropy.view(-1),
        correct=None if correct is None else correct.view(-1),
    )
    _summarise(passes, head, summary, saved, precompute, (0.0, 1.0, 0.0))
    _reduce(summary.picked - summary.normaliser, head.kept, reduction, out)
    for statistic in (summary.entropy, summary.correct):
        if statistic is not None:
            statistic.masked_fill_(~head.kept, 0)


def _summarise(
    passes: Passes,
    head: Head,
    summary: Summary,
    saved: Saved,
    precompute: str,
    terms: tuple[float, float, float],
) -> None:
    """Fills the summary, and the gradients of the sum of the losses that `saved` has room for.

    `terms` are the z_loss, on_target and on_all of Slopes.
    """
    tokens, classes = len(head.hidden), len(head.weight)
    if not tokens:
        for gradient in (saved.grad_weight, saved.grad_bias):
            if gradient is not None:
                gradient.zero_()
        return
    step = _chunk_tokens(head, precompute)
    slopes, factor, weight = None, head.scale / LIFT, head.weight
    if saved.grad_hidden is not None:
        slopes = Slopes(summary.normaliser, head.kept.to(head.wide).mul_(LIFT), *terms)
        weight = weight.to(head.wide) if weight.is_cpu else weight  # Once, not for each chunk.
    if slopes and in_epilogue.takes(head, summary, slopes, step):
        for start in range(0, tokens, step):
            in_epilogue.summarise(head, slice(start, start + step), summary, saved)
        return
    buffer = head.hidden.new_empty(step, padded(classes))
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        chunk = head.chunk(rows, slice(0, classes), buffer)
        passes.summarise(chunk, of_tokens(summary, rows), slopes and of_tokens(slopes, rows))
        if saved.grad_hidden is not None:
            add_product(saved.grad_hidden[rows], chunk.products, weight, False, factor)
        if saved.grad_weight is not None:
            add_product(saved.grad_weight, chunk.products.T, head.hidden[rows], start > 0, factor)
        if saved.grad_bias is not None:  # On a GPU, torch.sum would take twice the chunk's memory.
            ones = buffer.new_ones(1, len(chunk.products))
            add_product(saved.grad_bias[None], ones, chunk.products, start > 0, factor)


def _chunk_tokens(head: Head, precompute: str) -> int:
    """Unless tiny, a chunk is at most half of the logits, and the size of a float32 weight."""
    (tokens, width), classes = head.hidden.shape, len(head.weight)
    most = CPU_CHUNK_TOKENS if head.hidden.is_cpu else CHUNK_TOKENS[precompute]
    most = min(most, 4 * width // head.hidden.element_size(), -(-tokens // 2))
    most = max(min(most, MAX_CHUNK_LOGITS // classes), MIN_CHUNK_LOGITS // classes, 1)
    even = -(-tokens // -(-tokens // most))
    return min(-(-even // 128) * 128, most, tokens)  # Whole tiles of a product, where they fit.


def _reduce(values: torch.Tensor, kept: torch.Tensor, reduction: str, out: torch.Tensor) -> None:
    values = torch.where(kept, values, 0)
    if reduction == "none":
        out.view(-1).copy_(values)
    else:
        out.copy_(values.sum() / kept.sum() if reduction == "mean" else values.sum())


def _check_targets(name: str, target: torch.Tensor, ignore_index: int, classes: int) -> None:
    if target.is_cpu:
        wrong = target[(target != ignore_index) & ((target < 0) | (target >= classes))]
        if len(wrong):
            raise Error(
                f"{name}: a target is out of range",
                needs=f"0 to {classes - 1}, or ignore_index, which is {ignore_index}",
                found=str(int(wrong[0])),
            )
