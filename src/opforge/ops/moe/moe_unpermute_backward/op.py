from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, INTEGERS, Tensor, normal, operator, require

from ..combination import check, sample_cases


@operator(dtypes=FLOATS, outputs=("grad_rows", "grad_weights"))
def moe_unpermute_backward(
    dy: Tensor,
    rows: Tensor,
    row_index: Annotated[Tensor, INTEGERS],
    weights: Annotated[Tensor | None, FLOATS],
) -> tuple[Tensor, Tensor]:
    """The gradients of moe_unpermute(rows, row_index, weights), given dy, that of its output."""
    require(dy.shape == check(rows, row_index, weights), "dy must be [..., hidden]")
    return rows.like(), rows.like(row_index.shape) if weights is None else weights.like()


@moe_unpermute_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for case in sample_cases():
        dy = normal(*case["row_index"].shape[:-1], case["rows"].shape[1])
        yield case | {"dy": dy, "_gradients": []}
