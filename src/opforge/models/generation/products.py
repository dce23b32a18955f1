"""The matrix products of a step. Projections that read the same input are one product."""

from typing import NamedTuple

import torch

from opforge.models.generation.architecture import Architecture, Linear


class Matrices(NamedTuple):
    """The weights of one product, as the operators take them."""

    weights: tuple[torch.Tensor, ...]
    scales: torch.Tensor | None = None


def products(architecture: Architecture) -> list[tuple[Linear, ...]]:
    """Four for each layer, and then the head."""
    found: list[tuple[Linear, ...]] = []
    for layer in architecture.layers:
        attention = layer.attention
        found += [(attention.q, attention.k, attention.v), (attention.o,)]
        found += [(layer.gate, layer.up), (layer.down,)]
    return [*found, (architecture.head,)]


def layer_weights(architecture: Architecture) -> int:
    return sum(each.weight.numel() for group in products(architecture)[:4] for each in group)


def own_matrices(architecture: Architecture) -> list[Matrices]:
    return [
        Matrices(tuple(each.weight.detach() for each in group)) for group in products(architecture)
    ]


def joined_bias(group: tuple[Linear, ...]) -> torch.Tensor:
    return torch.cat(
        [
            each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias
            for each in group
        ]
    )
