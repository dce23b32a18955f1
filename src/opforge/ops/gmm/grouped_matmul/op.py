import itertools
import random
from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, constant, int32, normal, operator, require


@operator(dtypes=FLOATS, autocast="lower")
def grouped_matmul(x: Tensor, weight: Tensor, offsets: Annotated[Tensor, int32]) -> Tensor:
    """Multiply each group of rows of x [T, K] by its own matrix of weight [E, K, N].

    offsets [E] holds each group's end row. Rows after the last group give zeros. weight may be a
    transposed view of [E, N, K], at no cost.
    """
    require((x.ndim == 2) & (weight.ndim == 3), "x must be [T, K] and weight [E, K, N]")
    require(weight.shape[1] == x.shape[1], "weight must be [E, K, N], with the K of x")
    require(weight.shape[0] >= 1, "there must be at least one group")
    require(offsets.shape == weight.shape[:1], "offsets must be [E]")
    require(x.shape[0] < 2**31, "there must be fewer than 2**31 rows")
    return x.like((x.shape[0], weight.shape[2]))


@grouped_matmul.backward("x")
def grad_x(ops: Any, grad: Any, weight: Any, offsets: Any) -> Any:
    return ops.grouped_matmul(grad, weight.swapaxes(1, 2), offsets)


@grouped_matmul.backward("weight")
def grad_weight(ops: Any, grad: Any, x: Any, weight: Any, offsets: Any) -> Any:
    if not hasattr(weight, "is_contiguous") or weight.is_contiguous():  # JAX has no layouts.
        return ops.grouped_matmul_backward(grad, x, offsets)
    # A parameter that is kept as [E, N, K] gets its gradient in that layout, and needs no copy.
    return ops.grouped_matmul_backward(x, grad, offsets).swapaxes(1, 2)


def _case(rows: int, depth: int, width: int, ends: list[int]) -> dict[str, Any]:
    weight = normal(len(ends), depth, width)
    return {"x": normal(rows, depth), "weight": weight, "offsets": constant(ends)}


@grouped_matmul.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case(200, 48, 32, [1, 1, 170]) | {"_label": "an empty group and spare rows"}
    yield _case(1, 7, 5, [1])
    yield _case(66, 64, 256, [65]) | {"_label": "a whole tile of columns", "_gradients": []}
    yield _case(0, 16, 16, [0, 0]) | {"_gradients": []}


@grouped_matmul.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    groups, depth, width = (16, 512, 384) if device == "cpu" else (64, 2048, 1536)
    generator = random.Random(0)
    shares = list(itertools.accumulate(generator.random() for _ in range(groups)))
    for rows in (1024 if device == "cpu" else 65536, 8):
        yield _case(rows, depth, width, [round(rows * share / shares[-1]) for share in shares])
