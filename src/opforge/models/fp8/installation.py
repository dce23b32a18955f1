"""Chooses the linear layers that train in FP8, marks them, reports on them and unmarks them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opforge.errors import Error
from opforge.models.fp8.products import Fp8Products, forward, require_fp8
from opforge.models.products import ATTRIBUTE
from opforge.models.projections.adapters import is_adapted

OPERATORS = ("quantize_transpose", "scaled_matmul")

_STACKS = (torch.nn.ModuleList, torch.nn.Sequential)
_FROZEN = "its weight is frozen, and only layers that are trained use FP8"


class Fp8Layers:
    def __init__(self, modules: Mapping[str, Any] | None = None) -> None:
        """Changes nothing until `install`. modules: all of a model's, by name; None for no FP8."""
        self._layers: dict[str, tuple[Any, Any]] = {}
        """Each with its parent."""
        self._left: dict[str, str] = {}
        if modules is None:
            return
        for name, linear, parent in _inside_blocks(modules):
            if reason := _why_left(name, linear, parent):
                self._left[name] = reason
            else:
                require_fp8(linear.weight.device)
                self._layers[name] = linear, parent
        if not (self._layers or self._left):
            raise Error(
                'matmul="fp8" found no linear layer to change',
                needs="torch.nn.Linear layers inside blocks that a ModuleList or Sequential holds",
                fix="call opforge.ops.quantized_linear from the model's own code",
            )

    @property
    def names(self) -> list[str]:
        return [*self._layers, *self._left]

    def install(self) -> None:
        products = functools.cache(Fp8Products)
        for linear, parent in self._layers.values():
            vars(linear)[ATTRIBUTE] = products(parent)
            linear.forward = functools.partial(forward, None, linear)

    def undo(self) -> None:
        for linear, _ in self._layers.values():
            vars(linear).pop(ATTRIBUTE, None)
            if getattr(vars(linear).get("forward"), "func", None) is forward:
                del linear.forward
        self._layers.clear()

    @property
    def replaced(self) -> dict[str, tuple[str, ...]]:
        trained = (name for name, (each, _) in self._layers.items() if each.weight.requires_grad)
        return dict.fromkeys(trained, OPERATORS)

    @property
    def left(self) -> dict[str, str]:
        replaced = self.replaced
        return self._left | {name: _FROZEN for name in self._layers if name not in replaced}

    def bypassed(self, not_called: str) -> dict[str, str]:
        used = {name: vars(self._layers[name][0])[ATTRIBUTE] for name in self.replaced}
        return {
            name: each.declined or not_called
            for name, each in used.items()
            if each.declined or not each.ran
        }


def _inside_blocks(modules: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each linear layer below an item of a stack, with its parent. A model's head is never that."""
    for name, module in modules.items():
        if isinstance(module, torch.nn.Linear):
            parts = name.split(".")
            above = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
            is_adapter = parts[-1] != "base_layer" and any(map(is_adapted, above))
            if not is_adapter and any(isinstance(each, _STACKS) for each in above[:-1]):
                yield name, module, above[-1]


def _why_left(name: str, linear: Any, parent: Any) -> str | None:
    if is_adapted(parent):
        return "it has an adapter, and only layers that are trained use FP8"
    if type(linear) is not torch.nn.Linear:
        return "it is a subclass of Linear"
    if hasattr(parent, "experts") or "router" in name.lower():
        return "it routes tokens, and rounding would change their experts"
    if ATTRIBUTE in vars(linear):
        return "it is accelerated already"
    return "something else has replaced its forward" if "forward" in vars(linear) else None
