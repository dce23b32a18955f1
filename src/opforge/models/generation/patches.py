"""Notices code that the stock loop would run for each token, and the fused one would not."""

import sys
from types import FunctionType
from typing import Any

import torch

from opforge.models.generation.outcome import Unserved
from opforge.models.parts import part_of
from opforge.models.tracing.origins import comes_from, undecorated

_LOOP = (
    "_sample",
    "_prefill",
    "_has_unfinished_sequences",
    "_update_model_kwargs_for_generation",
    "prepare_inputs_for_generation",
)
_PHI3 = "Phi3ForCausalLM.prepare_inputs_for_generation"


def require_stock_loop(model: Any) -> None:
    for name in ("generate", *_LOOP):
        own = _qualified_name(model, name) in (f"GenerationMixin.{name}", _PHI3)
        if not own or (name in _LOOP and name in vars(model)):
            raise Unserved(f"the model's {name} is not transformers' usual one")
    if "forward" in vars(model) and not part_of(model.forward):
        raise Unserved("something has wrapped the model's forward")
    if type(model).__call__ is not torch.nn.Module.__call__:
        raise Unserved("the model has a __call__ of its own")


def longest_sequence(model: Any) -> int:
    """Past this, Phi-3 drops its cache and starts again."""
    if _qualified_name(model, "prepare_inputs_for_generation") == _PHI3:
        return getattr(model.config, "original_max_position_embeddings", sys.maxsize)
    return sys.maxsize


def is_stock(value: Any, name: str) -> bool:
    """Whether this is transformers' processor or criterion of that name, unpatched."""
    cls = type(value)
    return (
        cls.__name__ == name and comes_from(cls, "transformers") and is_own(vars(cls)["__call__"])
    )


def is_own(function: Any) -> bool:
    return isinstance(function, FunctionType) and comes_from(undecorated(function), "transformers")


def _qualified_name(model: Any, name: str) -> str | None:
    method: Any = getattr(type(model), name, None)
    return undecorated(method).__qualname__ if is_own(method) else None
