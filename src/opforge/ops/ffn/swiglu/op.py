from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. The two halves of one packed projection are read without a copy."""
    require(up.shape == gate.shape, "up must have the shape of gate")
    return gate.like()


@swiglu.backward("gate", "up")
def gradients(ops: Any, grad: Any, gate: Any, up: Any) -> Any:
    return ops.swiglu_backward(grad, gate, up)


@swiglu.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(7,), (), (33, 127), (2, 9, 64), (5, 4104), (0, 8), (3, 0)]:
        yield {"gate": normal(*shape, std=3), "up": normal(*shape)}
    yield {"gate": normal(4, 64, std=100), "up": normal(4, 64), "_label": "saturated"}


@swiglu.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    for tokens in (256, 1) if device == "cpu" else (16384, 128, 1):
        yield {"gate": normal(tokens, 14336), "up": normal(tokens, 14336)}
