"""A model's output that has no logits, keeps their place, and tells their reader what to do."""

import dataclasses
import functools
import sys
import warnings
from typing import Any

import torch

ADVICE = (
    "there are no logits: in training mode, a call with labels computes the loss without them. "
    'To get them, use opforge.accelerate(model, skip=["linear_cross_entropy"]), or pass no labels'
)
_PLUMBING = ("dataclasses", "torch.", "transformers.utils.", "opforge.")
"""Modules that read every field of an output, to copy it or to look for tensors."""


def _advise() -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    reader = sys._getframe(2)
    plumbing = reader.f_globals.get("__name__", "").startswith(_PLUMBING)
    if not plumbing and reader.f_code.co_name not in ("__repr__", "__eq__"):
        warnings.warn(f"opforge: {ADVICE}", stacklevel=3)


@functools.cache
def without_logits(base: Any) -> Any:
    """A subclass of one of transformers' ModelOutput classes."""
    names = [field.name for field in dataclasses.fields(base)]

    def read(self: Any) -> Any:
        if (logits := self.__dict__.get("logits")) is None:
            _advise()
        return logits

    def write(self: Any, logits: Any) -> None:
        self.__dict__["logits"] = logits

    def places(self: Any) -> list[str]:
        return [name for name in names if name == "logits" or name in self]

    def to_tuple(self: Any) -> tuple[Any, ...]:
        return tuple(self.get(name) for name in places(self))

    def getitem(self: Any, key: Any) -> Any:
        if "logits" not in self:
            if key == "logits":
                raise KeyError(ADVICE)
            if isinstance(key, int) and places(self)[key] == "logits":
                _advise()
            if isinstance(key, slice) and "logits" in places(self)[key]:
                _advise()
        return base.__getitem__(self, key)

    def reduce(self: Any) -> Any:
        return _rebuild, (base, dict(self))

    members = {
        "__module__": __name__,
        "logits": property(read, write),
        "to_tuple": to_tuple,
        "__getitem__": getitem,
        "__reduce__": reduce,
    }
    return type(base)(base.__name__, (base,), members)


def _rebuild(base: Any, fields: dict[str, Any]) -> Any:
    return without_logits(base)(**fields)
