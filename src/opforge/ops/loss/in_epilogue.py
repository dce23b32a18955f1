"""The commonest loss with no pass over its logits: the product's epilogue takes their exponentials.

A row's sum is known only afterwards, so the division by it moves to the narrow side of the other
two products: to the result of one, and to the hidden states of the other.
"""

import functools

import torch

from opforge import ops
from opforge.frameworks.package import choice
from opforge.runtime import scope

from .chunks import Head, Slopes, Summary, add_product
from .contract import Saved

MIN_TOKENS, MIN_WIDTH, MIN_CLASSES = 1024, 1536, 8192
"""Of a chunk. Fewer leave large tiles part empty, or let the epilogue outlast the product."""


def takes(head: Head, summary: Summary, slopes: Slopes, tokens: int) -> bool:
    classes, width = head.weight.shape
    if tokens < MIN_TOKENS or width < MIN_WIDTH or classes < MIN_CLASSES or (width | classes) % 8:
        return False
    others = head.bias, head.soft_cap, summary.total, summary.entropy, summary.correct
    if any(each is not None for each in others) or slopes.z_loss or head.scale <= 0:
        return False
    return has_kernel(head.hidden.device, head.hidden.dtype, scope.current.get().policy_key)


@functools.lru_cache(64)
def has_kernel(device: torch.device, dtype: torch.dtype, policy: bytes) -> bool:
    if device.type != "cuda" or dtype is not torch.bfloat16:
        return False
    matrix = torch.empty(8, 8, dtype=dtype, device=device)
    target = matrix.new_empty(8, dtype=torch.int64)
    impl = choice(ops.linear_cross_entropy_logits_backward, matrix, matrix, target, 1.0)
    return impl == "vendor.cuda_hopper"


def summarise(head: Head, rows: slice, summary: Summary, saved: Saved) -> None:
    """Fill these tokens' summary and gradients, and add their share to the weight's."""
    hidden = head.hidden[rows]
    slopes, total, summary.normaliser[rows], summary.picked[rows] = (
        ops.linear_cross_entropy_logits_backward(hidden, head.weight, head.target[rows], head.scale)
    )
    factor = torch.where(head.kept[rows], head.scale / total, 0)[:, None]
    add_product(saved.grad_hidden[rows], slopes, head.weight, keep=False)
    saved.grad_hidden[rows].mul_(factor)
    if saved.grad_weight is not None:
        divided = torch.mul(hidden, factor, out=torch.empty_like(hidden))
        add_product(saved.grad_weight, slopes.T, divided, keep=rows.start > 0)
