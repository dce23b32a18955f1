from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, float32, normal, operator, require

from ..lora_contract import check, sample_cases


@operator(
    dtypes=FLOATS,
    outputs=("grad_gate", "grad_up", "grad_low", "grad_factors"),
    backward_of="lora_swiglu",
)
def lora_swiglu_backward(
    dy: Tensor,
    dlow_down: Tensor,
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    a_down: Tensor,
    scale: float,
    wide: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of lora_swiglu, given those of its outputs.

    The rows of grad_factors are those of b_gate, b_up and a_down, flattened: in float32 if wide.
    """
    check(gate, up, low, b_gate, b_up, a_down)
    require(dy.shape == gate.shape, "dy must have the shape of gate")
    require(dlow_down.shape == (gate.shape[0], a_down.shape[0]), "dlow_down must be [tokens, rank]")
    factors = gate.like((3, a_down.numel), float32 if wide else gate.dtype)
    return gate.like(), up.like(), low.like(), factors


@lora_swiglu_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for case in sample_cases():
        (tokens, width), rank = case["gate"].shape, case["a_down"].shape[0]
        yield {"dy": normal(tokens, width), "dlow_down": normal(tokens, rank), "wide": False} | case
