from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator, require

from ..shapes import check_product, check_shards, grad_of_right, lone_rank_cases


@operator(dtypes=FLOATS, outputs=("out", "gathered"), saved=["gathered"], autocast="lower")
def all_gather_matmul(
    a: Tensor, b: Tensor, group: str | None, rows: list[int], rank: int
) -> tuple[Tensor, Tensor]:
    """Every rank's a [rows, ..., K], joined along the first axis, @ this rank's b [K, N]."""
    check_product(a, b)
    check_shards(rows, rank)
    require(a.shape[0] == rows[rank], "a must have rows[rank] rows")
    return a.like((sum(rows), *a.shape[1:-1], b.shape[1])), a.like((sum(rows), *a.shape[1:]))


@all_gather_matmul.backward("a")
def grad_a(ops: Any, grad: Any, b: Any, group: str | None, rows: list[int]) -> Any:
    return ops.matmul_reduce_scatter(grad, b.swapaxes(0, 1), group, rows=rows)


@all_gather_matmul.backward("b")
def grad_b(grad: Any, gathered: Any) -> Any:
    return grad_of_right(gathered, grad)


@all_gather_matmul.samples
def samples() -> Iterator[dict[str, Any]]:
    return lone_rank_cases(sharded=True)
