from collections.abc import Iterator
from typing import Any

from opforge import DType, Tensor, float8_e4m3fn, float32, int8, normal, operator, require

from ..formats import CODES, FORWARD_ONLY, VALUES, no_gradient, require_codes


@operator(dtypes=VALUES, outputs=("codes", "scale"), autocast="none")
def quantize(
    x: Tensor, dtype: DType = float8_e4m3fn, per_row: bool = False
) -> tuple[Tensor, Tensor]:
    """Codes of 8 bits and a float32 scale, such that x [..., width] is about codes * scale.

    dtype is float8_e4m3fn, float8_e5m2 or int8. The scale is [], or [..., 1] with per_row. It maps
    the largest magnitude to the largest code. Where there is an infinity or a NaN, the scale is NaN
    and its codes are 0, so that whatever is computed from them is NaN.
    """
    require(x.ndim > 0, "x must be [..., width]")
    require_codes(dtype)
    return x.like(x.shape, dtype), x.like((*x.shape[:-1], 1) if per_row else (), float32)


quantize.backward("x")(no_gradient)


@quantize.samples
def samples() -> Iterator[dict[str, Any]]:
    shapes = [(7,), (33, 127), (2, 67, 128), (3, 4104), (9, 1), (0, 8), (3, 0)]
    for index, shape in enumerate(shapes):
        yield FORWARD_ONLY | {"x": normal(*shape), "dtype": CODES[index % 3]}
        yield FORWARD_ONLY | {"x": normal(*shape), "dtype": CODES[(index + 1) % 3], "per_row": True}


@quantize.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    x = normal(1024 if device == "cpu" else 16384, 4096)
    yield FORWARD_ONLY | {"x": x}
    yield FORWARD_ONLY | {"x": x, "dtype": int8, "per_row": True, "_label": "int8 rows"}
