"""What the contracts of rope and its backward share."""

from collections.abc import Iterator
from typing import Any

from opforge import Tensor, normal, require, uniform


def check(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, partial: bool
) -> None:
    require(unsqueeze_dim in (1, 2), "unsqueeze_dim, the axis of the heads, must be 1 or 2")
    layout = "[B, heads, S, D]" if unsqueeze_dim == 1 else "[B, S, heads, D]"
    require(q.ndim == 4 and k.ndim == 4, f"q and k must be {layout}")
    axes = (0, 3 - unsqueeze_dim, 3)
    for axis in axes:
        require(k.shape[axis] == q.shape[axis], f"q and k, {layout}, may differ only in heads")
    batch, length, width = (q.shape[axis] for axis in axes)
    tables = "cos must be [S, D], [1, S, D] or [B, S, D]"
    require(cos.ndim in (2, 3), tables)
    require(cos.shape[-2] == length, tables)
    if partial:
        require(cos.shape[-1] <= width, "cos must be no wider than D")
        require(cos.shape[-1] % 2 == 0, "the width of cos must be even")
    else:
        require(width % 2 == 0, "D must be even")
        require(cos.shape[-1] == width, f"{tables}; narrower tables need partial=True")
    if cos.ndim == 3:
        require((cos.shape[0] == 1) | (cos.shape[0] == batch), tables)
    require(sin.shape == cos.shape, "sin must have the shape of cos")


def case(
    batch: int,
    heads: tuple[int, int],
    table: tuple[int, ...],
    interleaved: bool = False,
    unsqueeze_dim: int = 1,
    passed: int = 0,
) -> dict[str, Any]:
    """A call whose rows have `passed` columns more than its tables."""
    length, width = table[-2], table[-1] + passed
    q, k = (
        normal(batch, *((count, length) if unsqueeze_dim == 1 else (length, count)), width)
        for count in heads
    )
    return {
        "q": q,
        "k": k,
        "cos": uniform(*table, low=-1),
        "sin": uniform(*table, low=-1),
        "interleaved": interleaved,
        "unsqueeze_dim": unsqueeze_dim,
        "partial": passed > 0,
        "_label": "interleaved" * interleaved,
    }


def sample_cases() -> Iterator[dict[str, Any]]:
    for interleaved in (False, True):
        yield case(2, (5, 2), (2, 37, 32), interleaved)
        yield case(3, (3, 1), (1, 5, 22), interleaved, unsqueeze_dim=2)
        yield case(2, (3, 1), (5, 32), interleaved, passed=40)
        yield case(1, (3, 2), (1, 3, 6), interleaved, unsqueeze_dim=2, passed=19)
    yield case(1, (2, 1), (3, 0), passed=8)
    yield case(2, (8, 2), (1, 128), unsqueeze_dim=2)
    yield case(1, (2, 0), (3, 2))
    yield case(2, (2, 1), (0, 8))
