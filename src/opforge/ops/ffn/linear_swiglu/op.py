import math
from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("out", "gate", "up"), autocast="lower")
def linear_swiglu(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """swiglu(gate, up), and gate = x @ gate_weight.T and up = x @ up_weight.T themselves.

    x is [..., width], and each weight is [inner, width].
    """
    require(x.ndim > 0, "x must be [..., width]")
    require(gate_weight.ndim == 2, "gate_weight must be [inner, width]")
    require(gate_weight.shape[1] == x.shape[-1], "gate_weight must be [inner, width]")
    require(up_weight.shape == gate_weight.shape, "up_weight must have the shape of gate_weight")
    shape = (*x.shape[:-1], gate_weight.shape[0])
    return x.like(shape), x.like(shape), x.like(shape)


@linear_swiglu.backward("x", "gate_weight", "up_weight")
def gradients(
    ops: Any,
    needs: frozenset[str],
    grad_out: Any,
    grad_gate: Any,
    grad_up: Any,
    x: Any,
    gate_weight: Any,
    up_weight: Any,
    gate: Any,
    up: Any,
) -> Any:
    def rows(tensor: Any) -> Any:
        return tensor.reshape((math.prod(tensor.shape[:-1]), tensor.shape[-1]))

    through_gate, through_up = ops.swiglu_backward(grad_out, gate, up)
    of_gate, of_up = rows(grad_gate + through_gate), rows(grad_up + through_up)
    return (
        (of_gate @ gate_weight + of_up @ up_weight).reshape(x.shape) if "x" in needs else None,
        of_gate.T @ rows(x) if "gate_weight" in needs else None,
        of_up.T @ rows(x) if "up_weight" in needs else None,
    )


def _case(tokens: tuple[int, ...], width: int, inner: int) -> dict[str, Any]:
    weight = normal(inner, width, std=max(width, 1) ** -0.5)
    return {"x": normal(*tokens, width), "gate_weight": weight, "up_weight": weight}


@linear_swiglu.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((), 8, 8)
    yield _case((2, 9), 72, 24)
    yield _case((270,), 328, 136)
    yield _case((5,), 7, 3)
    yield _case((0,), 8, 8)


@linear_swiglu.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    sizes = [(256, 512, 1792)] if device == "cpu" else [(8192, 2048, 8192), (8192, 4096, 14336)]
    for tokens, width, inner in sizes:
        yield _case((tokens,), width, inner)
