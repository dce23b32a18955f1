from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. The two halves of one packed projection are read without a copy.

    approximate is "tanh", as in Gemma, or "none" for the form with erf.
    """
    require(approximate in ("tanh", "none"), 'approximate must be "tanh" or "none"')
    require(up.shape == gate.shape, "up must have the shape of gate")
    return gate.like()


@geglu.backward("gate", "up")
def gradients(ops: Any, grad: Any, gate: Any, up: Any, approximate: str) -> Any:
    return ops.geglu_backward(grad, gate, up, approximate)


def _case(approximate: str, *shape: int, std: float = 1.0) -> dict[str, Any]:
    return {"gate": normal(*shape, std=std), "up": normal(*shape), "approximate": approximate}


@geglu.samples
def samples() -> Iterator[dict[str, Any]]:
    for approximate in ("tanh", "none"):
        yield _case(approximate, 9, 127, std=2)
        yield _case(approximate, 2, 9, 64, std=2)
        yield _case(approximate, 4, 64, std=100) | {"_label": "saturated"}
    for shape in [(), (2, 4104), (0, 8), (3, 0)]:
        yield _case("tanh", *shape)


@geglu.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    for approximate in ("tanh", "none"):
        yield _case(approximate, 256 if device == "cpu" else 16384, 14336) | {"_label": approximate}
    yield _case("tanh", 1, 14336)
