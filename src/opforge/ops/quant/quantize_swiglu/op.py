from collections.abc import Iterator
from typing import Any

from opforge import DType, Tensor, float8_e4m3fn, float8_e5m2, normal, operator, require

from ..formats import FORWARD_ONLY, VALUES, both_layouts, no_gradient


@operator(dtypes=VALUES, outputs=("codes", "transposed", "scale"), autocast="none")
def quantize_swiglu(
    gate: Tensor,
    up: Tensor,
    dy: Tensor | None = None,
    dtype: DType = float8_e4m3fn,
    copies: str = "both",
    headroom: float = 1.0,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """quantize_transpose of silu(gate) * up [rows, width], which is never written to memory.

    Given its gradient dy, it quantises those of gate and up instead, as [rows, 2 * width].
    """
    require(gate.ndim == 2, "gate must be [rows, width]")
    require(up.shape == gate.shape, "up must have the shape of gate")
    if dy is not None:
        require(dy.shape == gate.shape, "dy must have the shape of gate")
    rows, width = gate.shape
    return both_layouts(gate, rows, width * (1 if dy is None else 2), dtype, copies, headroom)


quantize_swiglu.backward("gate", "up", "dy")(no_gradient)


def _case(rows: int, width: int, backward: bool, **options: Any) -> dict[str, Any]:
    case = {
        "gate": normal(rows, width, std=2),
        "up": normal(rows, width),
        **options,
        **FORWARD_ONLY,
    }
    return case | ({"dy": normal(rows, width), "dtype": float8_e5m2} if backward else {})


@quantize_swiglu.samples
def samples() -> Iterator[dict[str, Any]]:
    for backward in (False, True):
        yield _case(5, 7, backward)
        yield _case(130, 136, backward, headroom=8.0)
        yield _case(35, 24, backward, headroom=1.01, copies="plain" if backward else "transposed")
    yield _case(0, 8, True)


@quantize_swiglu.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    size = 1024 if device == "cpu" else 8192
    yield _case(size, size, False, headroom=8.0)
    yield _case(size, size, True, headroom=64.0, _label="gradients")
