"""What the contracts of the quantising operators share."""

from typing import Any, NoReturn

from opforge import (
    DType,
    Error,
    Tensor,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    require,
)

VALUES = [float32, float16, bfloat16]
CODES = [float8_e4m3fn, float8_e5m2, int8]


def require_codes(dtype: DType) -> None:
    require(dtype in CODES, "dtype must be float8_e4m3fn, float8_e5m2 or int8")


def both_layouts(
    x: Tensor, rows: Any, columns: Any, dtype: DType, copies: str, headroom: float
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    require_codes(dtype)
    require(
        copies in ("both", "plain", "transposed"), 'copies must be "both", "plain" or "transposed"'
    )
    require(1 <= headroom <= 2**16, "headroom must be from 1 to 65536")
    return (
        None if copies == "transposed" else x.like((rows, columns), dtype),
        None if copies == "plain" else x.like((columns, (rows + 15) // 16 * 16), dtype),
        x.like((), float32),
    )


def no_gradient() -> NoReturn:
    """Autograd would round a gradient of FP8 codes to FP8, with no scale."""
    raise Error(
        "quantising has no gradient", fix="train with quantized_linear, or detach what you quantise"
    )


FORWARD_ONLY: dict[str, Any] = {"_gradients": []}
