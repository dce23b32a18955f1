"""One node of the autograd graph for all the layers that read one input."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge.frameworks.torch import compat
from opforge.models.projections import inputs, lora, matrices
from opforge.models.projections.layers import Layer
from opforge.models.projections.matrices import cast, product
from opforge.runtime import scope

_FIELDS = 4
"""The tensors of a Layer: weight, bias, a and b."""


def project(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> Any:
    """Each layer's result, in this dtype."""
    if any(layer.a is not None for layer in layers):
        recipe = inputs.recipe_for(x)
    else:
        x = cast(x, dtype)
        trained = any(layer.weight.requires_grad for layer in layers)
        recipe = inputs.as_it_is(x) if trained else inputs.unneeded(x)
    call = _Call(_lowered(layers, dtype), dtype, x.shape, recipe.function)
    return call.apply((x,), recipe.tensors)


def project_gated(gate: Tensor, up: Tensor, kind: str, layer: Layer, dtype: torch.dtype) -> Any:
    """The layer's result for activation(gate) * up, which is not kept."""
    remake = functools.partial(inputs.gate, kind=kind)
    call = _Call(_lowered([layer], dtype), dtype, gate.shape, remake, kind)
    return call.apply((gate, up), (gate, up))[0]


def _lowered(layers: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    return [Layer(cast(each.weight, dtype), cast(each.bias, dtype), *each[2:]) for each in layers]


@dataclass
class _Call:
    layers: Sequence[Layer]
    """Until the forward pass ends. After that, tensors are held only by autograd."""
    dtype: torch.dtype
    shape: torch.Size
    remake: Any
    """Gives the input from the tensors that were kept for that."""
    kind: str | None = None
    """The activation, if the input is a gate's output."""
    branches: Sequence[lora.Branch] = ()
    keeper: Any = None

    def apply(self, given: Sequence[Tensor], ingredients: Sequence[Tensor]) -> Any:
        self.branches = lora.branches_of(self.layers)
        parameters = [each for layer in self.layers for each in layer[:_FIELDS]]
        kept = (*ingredients, *parameters)
        if self.kind and not self.branches and given[0].requires_grad and torch.is_grad_enabled():
            gate = _Keeper.apply(given[0], kept)  # type: ignore[no-untyped-call]
            given, kept, self.keeper = (gate, given[1]), (), gate.grad_fn
        with compat.without_autocast(given[0]):
            return _Projections.apply(self, kept, *given, *parameters)  # type: ignore[no-untyped-call]


class _Keeper(torch.autograd.Function):
    """Saves tensors for the next node, before that computes anything.

    Gradient checkpointing stops at the last tensor that is saved. It thus skips a layer's last
    product, as it does that of a torch.nn.Linear.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Sequence[Tensor | None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, kept: Sequence[Any], *tensors: Any) -> tuple[Tensor, ...]:
        layers, call.layers = call.layers, ()
        given = tensors[: -_FIELDS * len(layers)]
        x = matrices.rows(call.remake(*given) if call.kind else given[0], call.dtype)
        outs: list[Any] = [None] * len(layers)
        small = [each for branch in call.branches for each in branch.forward(x, layers, outs)]
        for index, layer in enumerate(layers):
            if layer.a is None:
                out = torch.nn.functional.linear(x, layer.weight, layer.bias)
            else:
                out = product(x, layer.weight.t(), outs[index])
            outs[index] = matrices.reshaped(out, call.shape)

        ctx.call, ctx.scope, ctx.given, ctx.small = (
            call,
            scope.current.get(),
            len(given),
            len(small),
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*small, *kept)
        needs = _by_layer(ctx.needs_input_grad[2 + len(given) :])
        if not any(ctx.needs_input_grad[2 : 2 + len(given)]):
            ctx.mark_non_differentiable(
                *(o for o, n in zip(outs, needs, strict=True) if not any(n))
            )
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        backward = _Backward(ctx, grads)
        # A GPU's backward pass has a thread of its own.
        with scope.resumed(ctx.scope), compat.without_autocast(backward.layers[0].weight):
            found = backward.differentiable() if torch.is_grad_enabled() else backward.fused()
        return None, None, *found


def _by_layer(values: Sequence[Any]) -> list[Any]:
    return [values[start : start + _FIELDS] for start in range(0, len(values), _FIELDS)]


class _Backward:
    """The gradients of the given tensors, and then of each layer's."""

    def __init__(self, ctx: Any, grads: Sequence[Tensor | None]) -> None:
        self.call: _Call = ctx.call
        saved, count = (self.call.keeper or ctx).saved_tensors, _FIELDS * len(grads)
        self.small = lora.shares(self.call.branches, saved[: ctx.small])
        self.ingredients = saved[ctx.small : -count]
        self.layers: list[Any] = [Layer(*each) for each in _by_layer(saved[-count:])]
        self.grads: list[Any] = [g if g is None else g.reshape(-1, g.shape[-1]) for g in grads]
        self.needs = ctx.needs_input_grad[2:]
        self.given: int = ctx.given
        self._x: Tensor | None = None

    @property
    def x(self) -> Tensor:
        if self._x is None:
            self._x = matrices.rows(self.call.remake(*self.ingredients), self.call.dtype)
        return self._x

    def fused(self) -> list[Tensor | None]:
        call, grads = self.call, self.grads
        needs_input = any(self.needs[: self.given])
        needs = [
            (False,) * _FIELDS if grad is None else need
            for grad, need in zip(grads, _by_layer(self.needs[self.given :]), strict=True)
        ]
        found: list[list[Any]] = [[None] * _FIELDS for _ in grads]

        def of_a(branch: lora.Branch, low: Tensor, x: Tensor) -> None:
            whole = matrices.gradient(low, x, self.layers[branch.members[0]].a.dtype)
            pieces = matrices.pieces(whole, branch.ranks, 0)
            for index, rows in zip(branch.members, pieces, strict=True):
                found[index][2] = rows if needs[index][2] else None

        dx, waiting = None, []
        for branch, kept in zip(call.branches, self.small, strict=True):
            low, a = branch.low_gradient(grads, kept), kept[1]
            for index, columns in zip(branch.members, branch.columns(kept[0]), strict=True):
                if needs[index][3]:
                    found[index][3] = matrices.gradient(
                        grads[index], columns, self.layers[index].b.dtype
                    )
            if branch.dropout:
                dropped, mask = branch.dropped_again(self.x)
                of_a(branch, low, dropped)
                del dropped
                dx = branch.through_mask(low @ a, mask, dx) if needs_input else None
            else:
                dx = product(low, a, dx) if needs_input else None
                waiting.append((branch, low))
        for grad, layer in zip(grads, self.layers, strict=True):
            if needs_input and grad is not None:
                dx = product(grad, layer.weight, dx)

        first: list[Any] = [None] * self.given if dx is None else [dx.view(call.shape)]
        if call.kind and dx is not None:
            wanted = self._x is None and (bool(waiting) or needs[0][0])
            gate, up = self.ingredients
            *first, x = inputs.gate_gradients(
                cast(first[0], gate.dtype), gate, up, call.kind, wanted
            )
            self._x, dx = self._x if x is None else matrices.rows(x, call.dtype), None

        for branch, low in waiting:
            of_a(branch, low, self.x)
        for grad, need, result in zip(grads, needs, found, strict=True):
            if grad is not None:
                result[:2] = grad.T @ self.x if need[0] else None, grad.sum(0) if need[1] else None
        return first + [each for result in found for each in result]

    def differentiable(self) -> list[Tensor | None]:
        """The same by PyTorch's own rules."""
        call = self.call

        def results(*tensors: Any) -> list[Tensor]:
            x = matrices.rows(call.remake(*tensors[:2]) if call.kind else tensors[0], call.dtype)
            layers = _by_layer([cast(each, call.dtype) for each in tensors[self.given :]])
            outs = [torch.nn.functional.linear(x, weight, bias) for weight, bias, _, _ in layers]
            for branch in call.branches:
                rows = branch.dropped_again(x)[0] if branch.dropout else x
                for index in branch.members:
                    a, b = layers[index][2:]
                    outs[index] = outs[index] + rows @ a.T @ b.T * branch.scaling
            return outs

        given = self.ingredients if call.kind else [call.remake(*self.ingredients)]
        tensors = [*given, *(each for layer in self.layers for each in layer[:_FIELDS])]
        return matrices.differentiate(results, tensors, self.needs, self.grads)
