from collections.abc import Iterator
from typing import Annotated, Any

from opforge import (
    FLOATS,
    INTEGERS,
    Tensor,
    constant,
    int32,
    int64,
    integers,
    normal,
    operator,
    require,
)


@operator(dtypes=FLOATS, outputs=("rows", "row_index", "offsets"))
def moe_permute(
    x: Tensor, expert_ids: Annotated[Tensor, INTEGERS], num_experts: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token of x [..., hidden] once for each of its expert_ids [..., k], by expert.

    Gives rows [tokens * k, hidden], in token order within an expert; int32 row_index [..., k],
    the row that each choice became; and int32 offsets [num_experts], each expert's end row.
    """
    require((x.ndim > 0) & (expert_ids.ndim > 0), "x must be [..., hidden] and expert_ids [..., k]")
    require(expert_ids.shape[:-1] == x.shape[:-1], "expert_ids must have a row for each token of x")
    require(num_experts >= 1, "num_experts must be at least 1")
    require(expert_ids.numel < 2**31, "there must be fewer than 2**31 rows")
    rows = x.like((expert_ids.numel, x.shape[-1]))
    return rows, expert_ids.like(dtype=int32), x.like((num_experts,), int32)


@moe_permute.backward("x")
def gradient(ops: Any, grad_rows: Any, row_index: Any) -> Any:
    return ops.moe_unpermute(grad_rows, row_index)


def _case(tokens: tuple[int, ...], hidden: int, k: int, experts: int) -> dict[str, Any]:
    ids = integers(*tokens, k, high=experts, dtype=int64)
    return {"x": normal(*tokens, hidden), "expert_ids": ids, "num_experts": experts}


@moe_permute.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((700,), 8, 3, 11)
    yield _case((2, 5), 37, 2, 300)
    yield _case((), 2056, 8, 64)
    yield _case((0,), 8, 2, 4)
    yield _case((3,), 0, 2, 4)
    yield {"x": normal(3, 16), "expert_ids": constant([[2], [2], [2]]), "num_experts": 4}


@moe_permute.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield _case((256 if device == "cpu" else 8192,), 2048, 8, 64)
    yield _case((1,), 2048, 8, 128)
