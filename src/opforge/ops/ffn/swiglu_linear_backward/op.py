from collections.abc import Iterator
from typing import Any

from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS, outputs=("grad_gate", "grad_up", "out"), backward_of="linear_swiglu")
def swiglu_linear_backward(
    dy: Tensor, weight: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of swiglu(gate, up) @ weight.T by gate and up, and swiglu(gate, up) again.

    dy is [..., width], weight [width, inner], and gate and up are [..., inner].
    """
    require(dy.ndim > 0, "dy must be [..., width]")
    require(weight.ndim == 2, "weight must be [width, inner]")
    require(weight.shape[0] == dy.shape[-1], "weight must be [width, inner]")
    require(gate.shape == (*dy.shape[:-1], weight.shape[1]), "gate must be [..., inner]")
    require(up.shape == gate.shape, "up must have the shape of gate")
    return gate.like(), up.like(), gate.like()


def _case(tokens: tuple[int, ...], width: int, inner: int) -> dict[str, Any]:
    return {
        "dy": normal(*tokens, width),
        "weight": normal(width, inner, std=max(width, 1) ** -0.5),
        "gate": normal(*tokens, inner, std=3),
        "up": normal(*tokens, inner),
    }


@swiglu_linear_backward.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case((), 8, 8)
    yield _case((2, 9), 72, 24)
    yield _case((270,), 328, 264)
    yield _case((5,), 7, 3)
    yield _case((0,), 8, 8)


@swiglu_linear_backward.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    sizes = [(256, 512, 1792)] if device == "cpu" else [(8192, 2048, 8192), (8192, 4096, 14336)]
    for tokens, width, inner in sizes:
        yield _case((tokens,), width, inner)
