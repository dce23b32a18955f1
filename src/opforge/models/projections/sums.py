"""Sums of matrix products: by one kernel where that is faster, and else by PyTorch's, in turn."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.package import choice
from opforge.frameworks.torch import compat
from opforge.runtime import scope

Terms = Sequence[tuple[Tensor, Tensor]]
"""The matrices a and b of each a @ b in a sum."""

MOST_RESULTS, MOST_TERMS = 4, 8
"""What one launch of multi_matmul takes on Hopper."""
TILE = 256
"""The side of the square that a pair of its processors computes."""
MIN_BUSY = 0.9
"""The share of the device that its tiles must keep at work. cuBLAS has tiles of other sizes."""


def each(results: Sequence[Terms], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """The sum of each result's terms, and of its bias if it has one."""
    if any(bias is not None for bias in biases) or not _pays(results):
        return [_in_turn(terms, bias) for terms, bias in zip(results, biases, strict=True)]
    outs = [a.new_empty((a.shape[0], b.shape[1])) for (a, b), *_ in results]
    lefts, rights = zip(*(term for terms in results for term in terms), strict=True)
    ops.multi_matmul(outs, lefts, rights, [len(terms) for terms in results])
    return outs


def one(terms: Terms, bias: Tensor | None = None) -> Tensor:
    return each([terms], [bias])[0]


def _in_turn(terms: Terms, bias: Tensor | None) -> Tensor:
    """Each product accumulates onto the last, so put the small ones first: they lose nothing."""
    (a, b), *others = terms
    # Selective checkpointing, a dispatch mode, would cache the result if it were not for out=.
    overwritten = others and compat.dispatch_mode_active()
    out = a.new_empty((a.shape[0], b.shape[1])) if overwritten else None
    out = torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    return add(others, out)


def add(terms: Terms, onto: Tensor) -> Tensor:
    """In place. FlopCounterMode would not count addmm_."""
    for a, b in terms:
        torch.addmm(onto, a, b, out=onto)
    return onto


def _pays(results: Sequence[Terms]) -> bool:
    """One product alone does not: at its power limit, a GPU runs ours and cuBLAS's alike."""
    if len(results) > MOST_RESULTS or not 1 < sum(map(len, results)) <= MOST_TERMS:
        return False
    if compat.dispatch_mode_active():  # Selective checkpointing looks for PyTorch's own products.
        return False
    first = results[0][0][0]
    at_once = tiles_at_once(first.device, first.dtype, scope.current.get().policy_key)
    if not at_once:
        return False
    elements = tiles = 0
    for terms in results:
        for a, b in terms:
            (rows, depth), columns = a.shape, b.shape[1]
            if (columns | depth) % 8 or not depth:
                return False
        elements += rows * columns
        tiles += -(-rows // TILE) * -(-columns // TILE)
    return elements > MIN_BUSY * TILE**2 * at_once * -(-tiles // at_once)


@functools.lru_cache(64)
def tiles_at_once(device: torch.device, dtype: torch.dtype, policy: bytes) -> int:
    """Zero if multi_matmul has no kernel for this device."""
    if device.type != "cuda":
        return 0
    matrices = [[torch.empty(8, 8, dtype=dtype, device=device)] for _ in range(3)]
    if choice(ops.multi_matmul, *matrices, [1]) != "vendor.cuda_hopper":
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count // 2
