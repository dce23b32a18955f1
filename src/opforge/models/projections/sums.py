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

MOST_RESULTS, MOST_TERMS, TILE = 4, 8, 256
"""What one launch of multi_matmul takes on Hopper, and the side of two processors' share."""
MIN_BUSY = 0.9
MIN_TERMS = 2


def each(results: Sequence[Terms], biases: Sequence[Tensor | None] = ()) -> list[Tensor]:
    """The sum of each result's terms, and of its bias if it has one."""
    if any(bias is not None for bias in biases):
        return [in_turn(terms, bias) for terms, bias in zip(results, biases, strict=True)]
    if not _pays(results):
        return [in_turn(terms) for terms in results]
    outs = [a.new_empty((a.shape[0], b.shape[1])) for (a, b), *_ in results]
    lefts, rights = zip(*(term for terms in results for term in terms), strict=True)
    ops.multi_matmul(outs, lefts, rights, [len(terms) for terms in results])
    return outs


def one(terms: Terms, bias: Tensor | None = None) -> Tensor:
    return each([terms], [bias])[0]


def in_turn(terms: Terms, bias: Tensor | None = None) -> Tensor:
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
    first = results[0][0][0]
    if not first.is_cuda or compat.dispatch_mode_active():  # A mode looks for PyTorch's products.
        return False
    units = _units(first.device, first.dtype, scope.current.get().policy_key)
    if not units or len(results) > MOST_RESULTS:
        return False
    if not MIN_TERMS <= sum(map(len, results)) <= MOST_TERMS:
        return False
    elements = tiles = 0
    for terms in results:
        for a, b in terms:
            (rows, depth), columns = a.shape, b.shape[1]
            if (columns | (depth if a.stride(1) == 1 else rows)) % 8:
                return False
        elements += rows * columns
        tiles += -(-rows // TILE) * -(-columns // TILE)
    return elements >= MIN_BUSY * TILE**2 * units * -(-tiles // units) > 0


@functools.lru_cache(64)
def _units(device: torch.device, dtype: torch.dtype, policy: bytes) -> int:
    """How many tiles the device takes at once. Zero if it has no kernel."""
    matrices = [[torch.empty(8, 8, dtype=dtype, device=device)] for _ in range(3)]
    if choice(ops.multi_matmul, *matrices, [1]) != "vendor.cuda_hopper":
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count // 2
