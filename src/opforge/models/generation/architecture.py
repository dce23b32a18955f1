"""A dense decoder as the fused step sees it. It holds the model's own tensors, never copies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Norm:
    """The arguments of rms_norm."""

    weight: torch.Tensor
    eps: float
    offset: float
    round_first: bool


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor
    """[outputs, inputs]. Where the model packs several projections, a view of some rows."""
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Attention:
    """o(attend(rope(q_norm(q(x))), rope(k_norm(k(x))), v(x))), with causal attention."""

    q: Linear
    k: Linear
    v: Linear
    o: Linear
    head_size: int
    q_norm: Norm | None
    """Over each head. Both are there, with the same settings, or neither is."""
    k_norm: Norm | None
    tables: int | None
    """Which of the model's rotary tables it uses, or None if it does not rotate."""
    interleaved: bool
    scale: float
    window: int | None
    """How many tokens a query sees, itself included."""
    soft_cap: float | None


@dataclass(frozen=True)
class Layer:
    """x += after_attention(attention(before_attention(x))); x += after_mlp(mlp(before_mlp(x)))"""

    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm
    gate: Linear
    up: Linear
    down: Linear
    activation: Literal["silu", "gelu", "gelu_tanh"]
    after_mlp: Norm | None


@dataclass(frozen=True)
class Architecture:
    embedding: torch.Tensor
    embedding_scale: torch.Tensor | None
    """Of no axes. It is cast to the embedding's dtype, then multiplies each looked-up row."""
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    soft_cap: float | None
    """If given, the logits are soft_cap * tanh(head's output / soft_cap)."""
    rotary: Callable[[int], list[tuple[torch.Tensor, torch.Tensor]]]
    """For a count of positions, each (cos, sin) [positions, columns] as ops.rope takes them.

    They may be narrower than a head, which is then partly rotated.
    """
    max_positions: int | None
    """Past this many, the model changes its tables with the length, so they cannot be made once."""
