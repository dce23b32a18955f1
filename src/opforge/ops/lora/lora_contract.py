"""The shapes and samples that lora_swiglu and its backward pass share."""

from collections.abc import Iterator
from typing import Any

from opforge import Tensor, normal, require


def check(
    gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, a_down: Tensor
) -> None:
    require(gate.ndim == 2, "gate must be [tokens, width]")
    require(up.shape == gate.shape, "up must have the shape of gate")
    require(a_down.ndim == 2, "a_down must be [rank, width]")
    (tokens, width), rank = gate.shape, a_down.shape[0]
    require(rank > 0, "the rank must be at least 1")
    require(a_down.shape[1] == width, "a_down must be [rank, width]")
    require(low.shape == (tokens, 2 * rank), "low must be [tokens, 2 * rank]")
    require(b_gate.shape == (width, rank), "b_gate must be [width, rank]")
    require(b_up.shape == (width, rank), "b_up must be [width, rank]")


def case(tokens: int, width: int, rank: int, scale: float = 2.0) -> dict[str, Any]:
    return {
        "gate": normal(tokens, width, std=2),
        "up": normal(tokens, width),
        "low": normal(tokens, 2 * rank),
        "b_gate": normal(width, rank, std=0.1),
        "b_up": normal(width, rank, std=0.1),
        "a_down": normal(rank, width, std=0.1),
        "scale": scale,
    }


def sample_cases() -> Iterator[dict[str, Any]]:
    yield case(9, 40, 16)
    yield case(70, 136, 5, scale=0.3)
    yield case(0, 8, 16)
