from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..shapes import check_product, grad_of_right, lone_rank_cases


@operator(dtypes=FLOATS, autocast="lower")
def matmul_all_reduce(a: Tensor, b: Tensor, group: str | None) -> Tensor:
    """The sum over the group of a [rows, ..., K] @ b [K, N], on every rank. K may differ."""
    check_product(a, b)
    return a.like((*a.shape[:-1], b.shape[1]))


# Every rank holds the same output, and is taken to hold the same gradient for it.
@matmul_all_reduce.backward("a")
def grad_a(grad: Any, b: Any) -> Any:
    return grad @ b.swapaxes(0, 1)


@matmul_all_reduce.backward("b")
def grad_b(grad: Any, a: Any) -> Any:
    return grad_of_right(a, grad)


@matmul_all_reduce.samples
def samples() -> Iterator[dict[str, Any]]:
    return lone_rank_cases(sharded=False)
