from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator

from ..matrices import case, check, rotation, sample_cases


@operator(dtypes=FLOATS)
def rope_matrix(x: Tensor, matrix: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """x * cos + (x @ matrix) * sin, for x [B, H, S, D] and tables [S, D] or [1, 1, S, D].

    Any matrix [D, D] is right. A signed permutation, as every rotary layout is, is fastest.
    """
    check(x, matrix, sin, cos)
    return x.like()


@rope_matrix.backward("x")
def grad_x(ops: Any, grad: Any, matrix: Any, sin: Any, cos: Any) -> Any:
    return ops.rope_matrix_backward(grad, matrix, sin, cos)


@rope_matrix.backward("matrix")
def grad_matrix(grad: Any, x: Any, sin: Any) -> Any:
    batch, heads, length, width = x.shape
    flat = (batch * heads * length, width)
    return x.reshape(flat).swapaxes(0, 1) @ (grad * sin).reshape(flat)


@rope_matrix.backward("sin")
def grad_sin(grad: Any, x: Any, matrix: Any, sin: Any) -> Any:
    return (grad * (x @ matrix)).sum((0, 1)).reshape(sin.shape)


@rope_matrix.backward("cos")
def grad_cos(grad: Any, x: Any, cos: Any) -> Any:
    return (grad * x).sum((0, 1)).reshape(cos.shape)


@rope_matrix.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases("x")


@rope_matrix.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    shape = (1, 8, 2048, 128) if device == "cpu" else (1, 24, 28800, 128)
    for label, matrix in (
        ("halves", rotation(128)),
        ("interleaved", rotation(128, interleaved=True)),
        ("44+44+40", rotation(44, 44, 40)),
        ("dense matrix", normal(128, 128)),
    ):
        yield case("x", shape, matrix) | {"_label": label, "_gradients": ["x"]}
