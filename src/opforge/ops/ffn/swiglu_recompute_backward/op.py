from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_gate", "grad_up", "out"), backward_of="swiglu")
def swiglu_recompute_backward(
    dy: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """swiglu_backward, and in the same pass swiglu(gate, up) again."""
    require(up.shape == gate.shape, "up must have the shape of gate")
    require(dy.shape == gate.shape, "dy must have the shape of gate")
    return gate.like(), up.like(), gate.like()


@swiglu_recompute_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for shape in [(), (33, 127), (2, 9, 64), (5, 4104), (0, 8)]:
        yield {"dy": normal(*shape), "gate": normal(*shape, std=3), "up": normal(*shape)}
