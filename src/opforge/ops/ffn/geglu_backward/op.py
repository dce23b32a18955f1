from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_gate", "grad_up"), backward_of="geglu")
def geglu_backward(dy: Tensor, gate: Tensor, up: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """The gradients of geglu(gate, up, approximate), given dy, the gradient of its output."""
    require(approximate in ("tanh", "none"), 'approximate must be "tanh" or "none"')
    require(up.shape == gate.shape, "up must have the shape of gate")
    require(dy.shape == gate.shape, "dy must have the shape of gate")
    return gate.like(), up.like()


@geglu_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    for approximate, shapes in (("tanh", [(), (2, 4104)]), ("none", [(0, 8), (2, 9, 64)])):
        for shape in [(9, 127), *shapes]:
            tensors = {"dy": normal(*shape), "gate": normal(*shape, std=2), "up": normal(*shape)}
            yield tensors | {"approximate": approximate}
