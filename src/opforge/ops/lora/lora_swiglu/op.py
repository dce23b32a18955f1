from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, operator

from ..lora_contract import case, check, sample_cases


@operator(dtypes=FLOATS, outputs=("out", "low_down"))
def lora_swiglu(
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """swiglu between layers with LoRA adapters, in one pass over gate and up [tokens, width].

    The halves of low [tokens, 2 * rank] are x @ A.T for the gate and for up. Each, times scale and
    its B.T, is added to the base layer's result. low_down is scale * out @ a_down.T.
    """
    check(gate, up, low, b_gate, b_up, a_down)
    return gate.like(), gate.like((gate.shape[0], a_down.shape[0]))


@lora_swiglu.backward("gate", "up", "low", "b_gate", "b_up", "a_down")
def gradients(
    ops: Any,
    grad_out: Any,
    grad_low_down: Any,
    gate: Any,
    up: Any,
    low: Any,
    b_gate: Any,
    b_up: Any,
    a_down: Any,
    scale: float,
) -> Any:
    *rows, factors = ops.lora_swiglu_backward(
        grad_out, grad_low_down, gate, up, low, b_gate, b_up, a_down, scale, False
    )
    shapes = (b_gate.shape, b_up.shape, a_down.shape)
    return *rows, *(factors[index].reshape(shape) for index, shape in enumerate(shapes))


@lora_swiglu.samples
def samples() -> Iterator[dict[str, Any]]:
    return sample_cases()


@lora_swiglu.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield case(256 if device == "cpu" else 8192, 8192, 16)
