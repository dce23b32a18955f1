"""The parts of a model: what replaces each, and when it must be left alone."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opforge.frameworks.transformers import forwards
from opforge.frameworks.transformers.families import Family, identify


@dataclass(frozen=True)
class Part:
    forward: Callable[..., Any]
    operators: tuple[str, ...]
    obstacle: Callable[[Any], str | None] = lambda module: None


def _not_silu(module: Any) -> str | None:
    name = type(module.act_fn).__name__
    return None if name in forwards.SILU_CLASSES else f"its activation is {name}, not SiLU"


def _new_parameters(module: Any) -> str | None:
    ours = inspect.signature(forwards.attention).parameters
    names = [name for name in inspect.signature(module.forward).parameters if name not in ours]
    return f"this version of transformers also gives it {', '.join(names)}" if names else None


def _second_norm_is_left(module: Any) -> str | None:
    second = module.post_attention_layernorm
    found = identify(type(second))
    if found is None or why_left(second, found[0], PARTS["norm"]):
        return "its post_attention_layernorm is left"
    return None


PARTS = {
    "norm": Part(forwards.norm, ("rms_norm",)),
    "layer": Part(forwards.layer, ("add_rms_norm",), _second_norm_is_left),
    "attention": Part(forwards.attention, ("rope",), _new_parameters),
    "mlp": Part(forwards.mlp, ("swiglu",), _not_silu),
    "router": Part(forwards.router, ("moe_topk",)),
    "experts": Part(
        forwards.experts, ("moe_permute", "grouped_matmul", "swiglu", "moe_unpermute"), _not_silu
    ),
    "head": Part(forwards.head, ("linear_cross_entropy",), forwards.why_head_is_needed),
}
OPERATORS = frozenset(name for part in PARTS.values() for name in part.operators)


def why_left(module: torch.nn.Module, family: Family, part: Part) -> str | None:
    if own := vars(module).get("forward"):
        ours = getattr(own, "func", None) is part.forward
        return "it is accelerated already" if ours else "something else has replaced its forward"
    if type(module).forward.__module__ != family.source:
        return f"{type(module).__name__} has a forward from outside transformers"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not torch.nn.Parameter or not parameter.is_floating_point():
            return f"it holds a {type(parameter).__name__} of {parameter.dtype}"
    return part.obstacle(module)
