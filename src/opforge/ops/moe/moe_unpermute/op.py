from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, INTEGERS, Tensor, operator

from ..combination import case, check, sample_cases


@operator(dtypes=FLOATS)
def moe_unpermute(
    rows: Tensor,
    row_index: Annotated[Tensor, INTEGERS],
    weights: Annotated[Tensor | None, FLOATS] = None,
) -> Tensor:
    """Give each token the sum of its rows [rows, hidden], times weights [..., k] if given.

    row_index [..., k] is as moe_permute gives it. The weights may have any floating dtype.
    """
    return rows.like(check(rows, row_index, weights))


@moe_unpermute.backward("rows", "weights")
def gradients(ops: Any, grad: Any, rows: Any, row_index: Any, weights: Any) -> Any:
    return ops.moe_unpermute_backward(grad, rows, row_index, weights)


@moe_unpermute.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases()


@moe_unpermute.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    for tokens in (256 if device == "cpu" else 8192, 1):
        yield case((tokens,), 2048, 8, tokens * 8)
