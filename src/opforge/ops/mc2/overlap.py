"""Matmuls cut into chunks, so that one chunk's collective runs during the next one's product.

On an accelerator, waiting for a collective only orders streams; the host goes on.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .groups import communicating, named

MAX_CHUNKS = 4
MIN_CHUNK_ROWS = 128
"""A matmul's tile. Not tuned on several GPUs."""


def all_reduce(a: torch.Tensor, b: torch.Tensor, group: str | None, out: torch.Tensor) -> None:
    left, products = a.flatten(0, -2), out.flatten(0, -2)
    chunks = max(1, min(MAX_CHUNKS, len(left) // MIN_CHUNK_ROWS))
    pending = []
    for rows, product in zip(left.tensor_split(chunks), products.tensor_split(chunks), strict=True):
        torch.mm(rows, b, out=product)
        pending.append(_start(dist.all_reduce, product, group))
    _finish(pending)


def all_gather(
    a: torch.Tensor,
    b: torch.Tensor,
    group: str | None,
    rows: list[int],
    rank: int,
    out: torch.Tensor,
    gathered: torch.Tensor,
) -> None:
    """Multiplies its own shard while the others arrive, then each in its turn."""
    shards, products = gathered.split(rows), out.split(rows)
    shards[rank].copy_(a)
    arrivals = [_start(dist.broadcast, shard, group, group_src=i) for i, shard in enumerate(shards)]
    _multiply(a, b, products[rank])
    for source, arrival in enumerate(arrivals):
        _finish([arrival])
        if source != rank:
            _multiply(shards[source], b, products[source])


def reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    group: str | None,
    rows: list[int],
    rank: int,
    out: torch.Tensor,
) -> None:
    """Sends each rank's rows on their way as soon as they are multiplied."""
    pending = []
    for owner, shard in enumerate(a.split(rows)):
        product = out if owner == rank else out.new_empty(len(shard), *out.shape[1:])
        _multiply(shard, b, product)
        pending.append(_start(dist.reduce, product, group, group_dst=owner))
    _finish(pending)


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(a.flatten(0, -2), b, out=out.flatten(0, -2))


def _start(collective: Any, tensor: torch.Tensor, group: str | None, **root: int) -> Any:
    if group is None or tensor.numel() == 0:  # Every rank sees the same sizes.
        return None
    with communicating():
        return collective(tensor, group=named(group), async_op=True, **root)


def _finish(pending: Iterable[Any]) -> None:
    with communicating():
        for work in filter(None, pending):
            work.wait()
