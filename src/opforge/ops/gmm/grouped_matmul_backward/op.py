from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, Tensor, constant, int32, normal, operator, require


@operator(dtypes=FLOATS, outputs="grad_weight")
def grouped_matmul_backward(dy: Tensor, x: Tensor, offsets: Annotated[Tensor, int32]) -> Tensor:
    """The gradient of grouped_matmul's weight: x.T @ dy over each group's rows."""
    require((x.ndim == 2) & (dy.ndim == 2), "x must be [T, K] and dy [T, N]")
    require(dy.shape[0] == x.shape[0], "dy must have a row for each row of x")
    require(offsets.ndim == 1, "offsets must be [E]")
    require(offsets.shape[0] >= 1, "there must be at least one group")
    require(x.shape[0] < 2**31, "there must be fewer than 2**31 rows")
    return x.like((offsets.shape[0], x.shape[1], dy.shape[1]))


@grouped_matmul_backward.backward("dy")
def grad_dy(ops: Any, grad: Any, x: Any, offsets: Any) -> Any:
    return ops.grouped_matmul(x, grad, offsets)


@grouped_matmul_backward.backward("x")
def grad_x(ops: Any, grad: Any, dy: Any, offsets: Any) -> Any:
    return ops.grouped_matmul(dy, grad.swapaxes(1, 2), offsets)


@grouped_matmul_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    yield {"dy": normal(80, 32), "x": normal(80, 48), "offsets": constant([1, 1, 70])}
    whole_tile = {"dy": normal(9, 128), "x": normal(9, 128), "offsets": constant([7])}
    yield whole_tile | {"_gradients": []}
