"""What the mc2 contracts share."""

import math
from collections.abc import Iterator
from typing import Any

from opforge import Tensor, normal, require


def check_product(a: Tensor, b: Tensor) -> None:
    require(a.ndim >= 2 and b.ndim == 2, "a must be [rows, ..., K] and b [K, N]")
    require(a.shape[-1] == b.shape[0], "a must be [rows, ..., K] and b [K, N]")


def check_shards(rows: list[int], rank: int) -> None:
    require(0 <= rank < len(rows), "rows must have one entry for each rank")
    for count in rows:
        require(count >= 0, "rows must not be negative")


def grad_of_right(a: Any, grad: Any) -> Any:
    """The gradient of b in a @ b."""
    rows = math.prod(a.shape[:-1])
    return a.reshape((rows, a.shape[-1])).swapaxes(0, 1) @ grad.reshape((rows, grad.shape[-1]))


def lone_rank_cases(sharded: bool) -> Iterator[dict[str, Any]]:
    for shape in [(5, 7), (259, 2, 7), (0, 7)]:
        shards = {"rows": [shape[0]], "rank": 0} if sharded else {}
        yield {"a": normal(*shape), "b": normal(7, 9), "group": None, **shards}
