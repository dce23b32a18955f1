"""What rewritten code calls in place of its linear layers.

Each call looks at the layers as they are then, and calls them as usual unless there is a gain.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.frameworks.torch import compat
from opforge.models.products import ATTRIBUTE
from opforge.models.projections import epilogues, function, inputs, lora_mlp
from opforge.models.projections.adapters import is_adapted
from opforge.models.projections.layers import Layer, dtype_for, is_projection, read, suits
from opforge.models.tracing.graph import Node

LORA = "lora"
"""Its name in a report, and for `skip`."""

suited: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""For each layer with an adapter that has been called: whether every call suited the fused code."""


def argument_of(node: Node) -> Node | None:
    """x, if the node is layer(x) for a linear layer, with or without an adapter."""
    match node:
        case Node("module", [child, Node() as x]) if not node.keywords and is_projection(child):
            return x
    return None


def _layer(module: Any, x: Any, dtype: torch.dtype | None, lora: bool, width: int = 0) -> Any:
    """The Layer that computes this call, or None."""
    plain = type(module) is torch.nn.Linear
    if not (plain or lora):
        return None
    layer = read(module)
    fits = dtype and not isinstance(layer, str) and suits(layer, x, width or x.shape[-1])
    if not (plain or (fits and module in suited)):
        suited[module] = bool(fits)
    return layer if fits else None


def _products(layers: Sequence[Layer]) -> Any:
    """The other arithmetic that they all have, if any."""
    first = layers[0].products
    return first if all(layer.products is first for layer in layers) else None


def _together(x: Tensor, layers: Sequence[Layer], dtype: Any) -> Any:
    if products := _products(layers):
        weights, biases = [each.weight for each in layers], [each.bias for each in layers]
        return products.linears(x, weights, biases)
    if any(layer.products for layer in layers):
        return None
    shares_a_gradient = len(layers) > 1 and x.requires_grad and torch.is_grad_enabled()
    if shares_a_gradient or any(layer.a is not None for layer in layers):
        return function.project(x, layers, dtype)
    return None


def alone(module: Any, x: Any, lora: bool = True) -> Tensor | None:
    """module(x), or None if the module's own code is to run."""
    if torch.compiler.is_compiling():
        return None
    if type(module) is torch.nn.Linear and ATTRIBUTE not in module.__dict__:
        return None
    layer = _layer(module, x, dtype := dtype_for(x), lora)
    return outs[0] if layer and (outs := _together(x, [layer], dtype)) else None


def call(module: Any, x: Any, lora: bool) -> Any:
    return module(x) if (out := alone(module, x, lora)) is None else out


class Siblings:
    """For one run of a forward that calls several layers on one tensor, with other code between."""

    def __init__(self, lora: bool) -> None:
        self._lora = lora
        self._ready: list[tuple[Any, Tensor, object, Tensor]] = []

    def __call__(self, module: Any, x: Any, *later: Any) -> Any:
        """module(x). The results of the later modules, which are to be given x too, wait here."""
        if torch.compiler.is_compiling():
            return module(x)
        for index, (each, given, version, out) in enumerate(self._ready):
            if each is module and given is x and version == compat.version(x):
                del self._ready[index]
                return out
        # Checkpointing runs a call with and without gradients. It must group alike both times where
        # that decides the rounding of other arithmetic, or the order of adapters' dropout masks.
        matters = torch.is_grad_enabled() or ATTRIBUTE in vars(module)
        if not (matters or any(map(is_adapted, (module, *later)))):
            return call(module, x, self._lora)
        if not later or (dtype := dtype_for(x)) is None or x.is_inference():
            return call(module, x, self._lora)
        if (first := _layer(module, x, dtype, self._lora)) is None:
            return module(x)
        others = [(m, layer) for m in later if (layer := _layer(m, x, dtype, self._lora))]
        if (outs := _together(x, [first, *(layer for _, layer in others)], dtype)) is None:
            return module(x)
        for (each, _), out in zip(others, outs[1:], strict=True):
            self._ready.append((each, x, compat.version(x), out))
        return outs[0]


def after_gate(module: Any, gate: Tensor, up: Tensor, kind: str, lora: bool) -> Any:
    """module(activation(gate) * up)"""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        layer = _layer(module, gate, dtype := dtype_for(up) and dtype_for(gate), lora)
        if layer and dtype and _would_keep_its_input(layer) and _are_kept(gate, up):
            return function.project_gated(gate, up, kind, layer, dtype)
    return call(module, inputs.gate(gate, up, kind), lora)


def _would_keep_its_input(layer: Layer) -> bool:
    return layer.a is not None or (layer.weight.requires_grad and layer.products is None)


def _are_kept(gate: Tensor, up: Tensor) -> bool:
    return gate.requires_grad or up.requires_grad


def _train_plainly(layers: Sequence[Layer]) -> bool:
    """Whether each is a trained weight and nothing else."""
    return torch.is_grad_enabled() and all(
        each.weight.requires_grad and each.bias is None and each.a is None and not each.products
        for each in layers
    )


def mlp(x: Any, gate: Any, up: Any, down: Any, kind: str, lora: bool) -> Any:
    """down(activation(gate(x)) * up(x)), or None if the layers are to be called one by one."""
    if torch.compiler.is_compiling() or (dtype := dtype_for(x)) is None:
        return None
    pair = [_layer(module, x, dtype, lora) for module in (gate, up)]
    if None in pair or pair[0].weight.shape != pair[1].weight.shape:
        return None
    first = pair[0]
    whole = first.products or (first.a is not None and not first.dropout and kind == "silu")
    inner = first.weight.shape[0]
    # Only if x needs a gradient do both ways save the same tensors, as checkpointing requires.
    trains = kind == "silu" and x.requires_grad and _train_plainly(pair)
    if trains and epilogues.pay(x, inner, dtype):
        last = _layer(down, x, dtype, lora, width=inner)
        if last and _would_keep_its_input(last):
            return function.swiglu_mlp(x, [*pair, last], dtype)
    if whole and (last := _layer(down, x, dtype, lora, width=inner)):
        layers = [*pair, last]
        if lora_mlp.takes(x, layers, dtype):
            return lora_mlp.run(x, layers, dtype)
        if products := _products(layers):
            weights, biases, *_ = zip(*layers, strict=True)
            if (out := products.mlp(x, weights, biases, kind)) is not None:
                return out
    if (outs := _together(x, pair, dtype)) is None:
        return None
    return after_gate(down, outs[0], outs[1], kind, lora)
