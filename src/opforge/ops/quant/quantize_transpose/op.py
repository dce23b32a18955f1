from collections.abc import Iterator
from typing import Any

from opforge import DType, Tensor, float8_e4m3fn, float8_e5m2, int8, normal, operator, require

from ..formats import FORWARD_ONLY, VALUES, both_layouts, no_gradient


@operator(dtypes=VALUES, outputs=("codes", "transposed", "scale"), autocast="none")
def quantize_transpose(
    x: Tensor,
    y: Tensor | None = None,
    z: Tensor | None = None,
    axis: int = 0,
    dtype: DType = float8_e4m3fn,
    copies: str = "both",
    headroom: float = 1.0,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """quantize with one scale for x [rows, columns], and the codes' transpose from the same pass.

    y and z, if given, are joined to x along axis first, as the weights of q, k and v might be.
    transposed is [columns, rows], with zeros after each row up to a multiple of 16. copies is
    "both", "plain" or "transposed"; the one that is not asked for is None.

    A headroom above 1 saves reading x twice. The largest code then stands for headroom times the
    largest magnitude in every 32nd row, or for the largest of all if that is more. None is clipped.
    """
    require(x.ndim == 2, "x must be [rows, columns]")
    require(axis in (0, 1), "axis must be 0 or 1")
    shape = list(x.shape)
    for more in (y, z):
        if more is not None:
            require(more.ndim == 2, "y and z must be [rows, columns]")
            require(
                more.shape[1 - axis] == x.shape[1 - axis], "x, y and z may differ only along axis"
            )
            shape[axis] += more.shape[axis]
    return both_layouts(x, shape[0], shape[1], dtype, copies, headroom)


quantize_transpose.backward("x", "y", "z")(no_gradient)


@quantize_transpose.samples
def samples() -> Iterator[dict[str, Any]]:
    yield FORWARD_ONLY | {"x": normal(5, 7)}
    yield FORWARD_ONLY | {"x": normal(130, 136), "headroom": 8.0}
    yield FORWARD_ONLY | {
        "x": normal(67, 131),
        "dtype": float8_e5m2,
        "headroom": 1.01,
        "_label": "a low guess",
    }
    yield FORWARD_ONLY | {"x": normal(48, 64), "dtype": int8, "copies": "plain"}
    yield FORWARD_ONLY | {
        "x": normal(33, 24),
        "dtype": float8_e5m2,
        "copies": "transposed",
        "headroom": 64.0,
    }
    yield FORWARD_ONLY | {
        "x": normal(35, 16),
        "y": normal(3, 16),
        "z": normal(9, 16, std=3),
        "headroom": 8.0,
    }
    yield FORWARD_ONLY | {"x": normal(9, 136), "y": normal(9, 8), "z": normal(9, 16), "axis": 1}
    yield FORWARD_ONLY | {"x": normal(9, 5), "z": normal(9, 6), "axis": 1}
    yield FORWARD_ONLY | {"x": normal(0, 8), "headroom": 8.0}
    yield FORWARD_ONLY | {"x": normal(3, 0)}


@quantize_transpose.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    x = normal(1024 if device == "cpu" else 16384, 4096)
    yield FORWARD_ONLY | {"x": x}
    yield FORWARD_ONLY | {"x": x, "headroom": 8.0, "_label": "headroom"}
