import math
from collections.abc import Iterator
from typing import Any

from opforge import DType, Tensor, float8_e4m3fn, float8_e5m2, int8, normal, operator, require

from ..formats import VALUES, require_codes


@operator(dtypes=VALUES, autocast="lower")
def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dtype: DType = float8_e4m3fn,
    per_row: bool = False,
    grad_dtype: DType | None = None,
) -> Tensor:
    """x [..., K] @ weight [N, K].T + bias [N], with x and weight quantised to dtype first.

    The gradients pass straight through the rounding. Their two products are quantised too, with
    the output's gradient in grad_dtype, or else in dtype. per_row gives the operands of each
    product a scale for each line along which it sums.
    """
    require(x.ndim > 0 and weight.ndim == 2, "x must be [..., K], and weight [N, K]")
    require(x.shape[-1] == weight.shape[1], "x [..., K] and weight [N, K] must agree on K")
    if bias is not None:
        require(bias.shape == weight.shape[:1], "bias must be [N]")
    require_codes(dtype)
    if grad_dtype is not None:
        require_codes(grad_dtype)
        require(
            (dtype == int8) == (grad_dtype == int8),
            "dtype and grad_dtype must be both FP8 or both int8",
        )
    return x.like((*x.shape[:-1], weight.shape[0]))


@quantized_linear.backward("x", "weight", "bias")
def gradients(
    ops: Any,
    needs: frozenset[str],
    grad: Any,
    x: Any,
    weight: Any,
    dtype: Any,
    per_row: bool,
    grad_dtype: Any,
) -> Any:
    def transposed(matrix: Any, dtype: Any) -> Any:
        if per_row:
            return ops.quantize(matrix.swapaxes(0, 1), dtype, True)
        return ops.quantize_transpose(matrix, dtype=dtype, copies="transposed")[1:]

    rows = math.prod(grad.shape[:-1])
    flat = grad.reshape((rows, grad.shape[-1]))
    grad_dtype = dtype if grad_dtype is None else grad_dtype
    grad_x = grad_weight = None
    if "x" in needs:
        a, a_scale = ops.quantize(grad, grad_dtype, per_row)
        b, b_scale = transposed(weight, dtype)
        grad_x = ops.scaled_matmul(a, b[:, : a.shape[-1]], a_scale, b_scale, None, x.dtype)
    if "weight" in needs:
        a, a_scale = transposed(flat, grad_dtype)
        b, b_scale = transposed(x.reshape((rows, x.shape[-1])), dtype)
        grad_weight = ops.scaled_matmul(a, b, a_scale, b_scale, None, x.dtype)
    return grad_x, grad_weight, flat.sum(0) if "bias" in needs else None


def is_near(got: Any, expected: Any) -> Any:
    """The reference does not round the gradient. e5m2 moves each value by up to an eighth."""
    return (got.double() - expected.double()).norm() <= 0.15 * expected.double().norm() + 1e-6


quantized_linear.check("grad_x")(is_near)
quantized_linear.check("grad_weight")(is_near)
quantized_linear.tolerance("out", atol=2e-3, rtol=2**-10)  # As scaled_matmul's.
quantized_linear.variants("negative")


def _case(rows: tuple[int, ...], depth: int, columns: int, **options: Any) -> dict[str, Any]:
    weight = normal(columns, depth, std=max(depth, 1) ** -0.5)
    return {"x": normal(*rows, depth), "weight": weight, **options}


@quantized_linear.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((2, 9), 32, 16, bias=normal(16), grad_dtype=float8_e5m2)
    yield _case((13,), 21, 11, per_row=True)
    yield _case((), 24, 40, bias=normal(40), dtype=int8, per_row=True)
    yield _case((0,), 8, 8, dtype=int8)


@quantized_linear.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    rows, depth, columns = (256, 512, 1792) if device == "cpu" else (8192, 4096, 14336)
    yield _case((rows,), depth, columns, grad_dtype=float8_e5m2)
    yield _case((rows,), depth, columns, dtype=int8, per_row=True, _label="int8 rows")
