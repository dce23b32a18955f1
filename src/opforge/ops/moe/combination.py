"""What the contracts of moe_unpermute and its backward operator share."""

from collections.abc import Iterator
from typing import Any

from opforge import Tensor, bfloat16, float32, int64, integers, normal, require, uniform


def check(rows: Tensor, row_index: Tensor, weights: Tensor | None) -> tuple[Any, ...]:
    """Gives the shape of the combined tokens."""
    require(rows.ndim == 2, "rows must be [rows, hidden]")
    require(row_index.ndim > 0, "row_index must be [..., k]")
    require(row_index.numel < 2**31, "row_index must have fewer than 2**31 elements")
    if weights is not None:
        require(weights.shape == row_index.shape, "weights must have the shape of row_index")
    return (*row_index.shape[:-1], rows.shape[1])


def case(tokens: tuple[int, ...], hidden: int, k: int, rows: int) -> dict[str, Any]:
    return {
        "rows": normal(rows, hidden),
        "row_index": integers(*tokens, k, high=max(rows, 1)),
        "weights": uniform(*tokens, k, dtype=float32),
    }


def sample_cases() -> Iterator[dict[str, Any]]:
    yield case((67,), 72, 3, 201)
    yield case((5,), 72, 2, 10) | {"weights": uniform(5, 2)}
    yield case((2, 3), 37, 2, 5) | {"weights": None}
    yield case((), 2056, 9, 9) | {"row_index": integers(9, high=9, dtype=int64)}
    yield case((0,), 8, 2, 0) | {"weights": uniform(0, 2, dtype=bfloat16)}
    yield case((3,), 0, 2, 6)
