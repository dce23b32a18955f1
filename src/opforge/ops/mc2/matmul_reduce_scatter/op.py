from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator, require

from ..shapes import check_product, check_shards, lone_rank_cases


@operator(dtypes=FLOATS, autocast="lower")
def matmul_reduce_scatter(
    a: Tensor, b: Tensor, group: str | None, rows: list[int], rank: int
) -> Tensor:
    """This rank's rows of the sum over the group of a [rows, ..., K] @ b [K, N]. K may differ."""
    check_product(a, b)
    check_shards(rows, rank)
    require(a.shape[0] == sum(rows), "rows must add up to the rows of a")
    return a.like((rows[rank], *a.shape[1:-1], b.shape[1]))


@matmul_reduce_scatter.backward("a", "b")
def gradients(
    ops: Any, grad: Any, a: Any, b: Any, group: str | None, rows: list[int], rank: int
) -> Any:
    return ops.matmul_reduce_scatter_backward(grad, a, b, group, rows, rank)


@matmul_reduce_scatter.samples
def samples() -> Iterator[dict[str, Any]]:
    return lone_rank_cases(sharded=True)
