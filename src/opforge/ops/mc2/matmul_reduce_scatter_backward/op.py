from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require

from ..shapes import check_product, check_shards


@operator(dtypes=FLOATS, outputs=("grad_a", "grad_b"))
def matmul_reduce_scatter_backward(
    dy: Tensor, a: Tensor, b: Tensor, group: str | None, rows: list[int], rank: int
) -> tuple[Tensor, Tensor]:
    """Both gradients of matmul_reduce_scatter, from one gathering of dy."""
    check_product(a, b)
    check_shards(rows, rank)
    require(a.shape[0] == sum(rows), "rows must add up to the rows of a")
    require(dy.shape == (rows[rank], *a.shape[1:-1], b.shape[1]), "dy must be shaped as the output")
    return a.like(), b.like()


@matmul_reduce_scatter_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    tensors = {"dy": normal(5, 2, 9), "a": normal(5, 2, 7), "b": normal(7, 9)}
    yield {**tensors, "group": None, "rows": [5], "rank": 0}
