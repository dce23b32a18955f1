"""One node of the autograd graph for all the layers that read one input."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge.models.projections import inputs, lora
from opforge.models.projections.layers import Layer
from opforge.runtime import scope

_FIELDS = 4
"""The tensors of a Layer: weight, bias, a and b."""


def project(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each layer's result, in this dtype."""
    if any(layer.a is not None for layer in layers):
        recipe = inputs.recipe_for(x) if torch.is_grad_enabled() else inputs.as_it_is(x)
    else:
        x = _cast(x, dtype)
        trained = any(layer.weight.requires_grad for layer in layers)
        recipe = inputs.as_it_is(x) if trained else inputs.unneeded(x)
    call = _Call(_lowered(layers, dtype), dtype, x.shape, recipe.function)
    return call.apply((x,), recipe.tensors)


def project_gated(gate: Tensor, up: Tensor, kind: str, layer: Layer, dtype: torch.dtype) -> Tensor:
    """The layer's result for activation(gate) * up, which is not kept."""
    call = _Call(
        _lowered([layer], dtype), dtype, gate.shape, lambda *pair: inputs.gate(*pair, kind), kind
    )
    return call.apply((gate, up), (gate, up))[0]


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)


def _lowered(layers: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    return [Layer(_cast(w, dtype), _cast(bias, dtype), *rest) for w, bias, *rest in layers]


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

    def apply(self, given: Sequence[Tensor], ingredients: Sequence[Tensor]) -> Sequence[Tensor]:
        self.branches = lora.branches_of(self.layers)
        parameters = [each for layer in self.layers for each in layer[:_FIELDS]]
        kept = (*ingredients, *parameters)
        if self.kind and not self.branches and given[0].requires_grad and torch.is_grad_enabled():
            given, kept = (_Keeper.apply(given[0], kept), *given[1:]), ()
            self.keeper = given[0].grad_fn
        return _Projections.apply(self, kept, *given, *parameters)  # type: ignore[no-any-return]

    def rows(self, x: Tensor) -> Tensor:
        return _cast(x, self.dtype).reshape(-1, self.shape[-1])  # type: ignore[no-any-return]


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
        x = call.rows(call.remake(*given) if call.kind else given[0])
        outs: list[Any] = [None] * len(layers)
        small = [each for branch in call.branches for each in branch.forward(x, layers, outs)]
        for index, layer in enumerate(layers):
            if layer.a is None:
                out = torch.nn.functional.linear(x, layer.weight, layer.bias)
            else:
                out = _product(x, layer.weight.T, outs[index])
            # A view that a Function returns could not be edited in place.
            outs[index] = torch.ops.aten._unsafe_view.default(out, (*call.shape[:-1], -1))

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
        device = backward.layers[0].weight.device.type
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope.resumed(ctx.scope))  # A GPU's pass has a thread of its own.
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
            found = backward.differentiable() if torch.is_grad_enabled() else backward.fused()
        return None, None, *found


def _by_layer(values: Sequence[Any]) -> list[Any]:
    return [values[start : start + _FIELDS] for start in range(0, len(values), _FIELDS)]


def _product(a: Tensor, b: Tensor, onto: Tensor | None) -> Tensor:
    """onto + a @ b, in place. FlopCounterMode would not count addmm_."""
    return torch.mm(a, b) if onto is None else torch.addmm(onto, a, b, out=onto)


class _Backward:
    """The gradients of the given tensors, and then of each layer's."""

    def __init__(self, ctx: Any, grads: Sequence[Tensor | None]) -> None:
        self.call: _Call = ctx.call
        saved, count = (self.call.keeper or ctx).saved_tensors, _FIELDS * len(grads)
        self.small = lora.shares(self.call.branches, saved[: ctx.small])
        self.ingredients = saved[ctx.small : -count]
        self.layers = [Layer(*each) for each in _by_layer(saved[-count:])]
        self.grads = [g if g is None else g.reshape(-1, g.shape[-1]) for g in grads]
        self.needs = ctx.needs_input_grad[2:]
        self.given: int = ctx.given
        self._x: Tensor | None = None

    @property
    def x(self) -> Tensor:
        if self._x is None:
            self._x = self.call.rows(self.call.remake(*self.ingredients))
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
            for index, rows in zip(branch.members, (low.T @ x).split(branch.ranks), strict=True):
                found[index][2] = rows if needs[index][2] else None

        dx, waiting = None, []
        for branch, kept in zip(call.branches, self.small, strict=True):
            low, a = branch.low_gradient(grads, kept), kept[1]
            for index, columns in zip(branch.members, kept[0].split(branch.ranks, 1), strict=True):
                if needs[index][3]:
                    found[index][3] = grads[index].T @ columns  # type: ignore[union-attr]
            if branch.dropout:
                dropped, mask = branch.dropped_again(self.x)
                of_a(branch, low, dropped)
                del dropped
                dx = branch.through_mask(low @ a, mask, dx) if needs_input else None
            else:
                dx = _product(low, a, dx) if needs_input else None
                waiting.append((branch, low))
        for grad, layer in zip(grads, self.layers, strict=True):
            if needs_input and grad is not None:
                dx = _product(grad, layer.weight, dx)

        first: list[Any] = [None] * self.given if dx is None else [dx.view(call.shape)]
        if call.kind and dx is not None:
            wanted = self._x is None and (bool(waiting) or needs[0][0])
            gate, up = self.ingredients
            *first, x = inputs.gate_gradients(
                _cast(*first, gate.dtype), gate, up, call.kind, wanted
            )
            self._x, dx = self._x if x is None else call.rows(x), None

        for branch, low in waiting:
            of_a(branch, low, self.x)
        for grad, need, result in zip(grads, needs, found, strict=True):
            if grad is not None:
                result[:2] = grad.T @ self.x if need[0] else None, grad.sum(0) if need[1] else None
        return first + [each for result in found for each in result]

    def differentiable(self) -> list[Tensor | None]:
        """The same by PyTorch's own rules, for create_graph=True."""
        call = self.call
        given = self.ingredients if call.kind else [call.remake(*self.ingredients)]
        tensors = [*given, *(each for layer in self.layers for each in layer[:_FIELDS])]
        # Aliases keep two of them apart when they are one tensor, or one derives from the other.
        tensors = [
            each.view_as(each).requires_grad_() if need else each
            for each, need in zip(tensors, self.needs, strict=True)
        ]
        x = call.rows(call.remake(*tensors[:2]) if call.kind else tensors[0])
        layers = [[_cast(t, call.dtype) for t in each] for each in _by_layer(tensors[self.given :])]
        outs = [torch.nn.functional.linear(x, weight, bias) for weight, bias, _, _ in layers]
        for branch in call.branches:
            rows = branch.dropped_again(x)[0] if branch.dropout else x
            for index in branch.members:
                a, b = layers[index][2:]
                outs[index] = outs[index] + rows @ a.T @ b.T * branch.scaling
        used = [(out, grad) for out, grad in zip(outs, self.grads, strict=True) if grad is not None]
        wanted = [each for each, need in zip(tensors, self.needs, strict=True) if need]
        results, grads = zip(*used, strict=True)
        found = iter(
            torch.autograd.grad(results, wanted, grads, create_graph=True, allow_unused=True)
        )
        return [next(found) if need else None for need in self.needs]
