"""One node of the autograd graph for all the layers that read one input."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.torch import compat, nodes
from opforge.models.projections import epilogues, inputs, lora, matrices, sums
from opforge.models.projections.layers import Layer
from opforge.models.projections.matrices import cast
from opforge.runtime import scope

_WEIGHT, _BIAS, _A, _B, _FIELDS = range(5)
"""The places of a Layer's tensors, and their number."""


def project(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> Any:
    """Each layer's result, in this dtype."""
    call, x, ingredients = _prepared(x, layers, dtype)
    return call.apply((x,), ingredients)


def project_gated(
    gate: Tensor, up: Tensor, kind: str, layer: Layer, dtype: torch.dtype, out: Tensor | None = None
) -> Any:
    """The layer's result for activation(gate) * up, which is not kept. It is `out`, if known."""
    remake = functools.partial(inputs.gate, kind=kind)
    call = _Call(_lowered([layer], dtype), dtype, gate.shape, remake, kind, gated=out)
    call.postpones = layer.a is None and bool(compat.saving_context())
    (result,) = call.apply((gate, up), (gate, up))
    if not call.postpones:
        return result
    with compat.without_autocast(gate):
        return nodes.filled(result, lambda: call.results((gate, up))[0][0])


def swiglu_mlp(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> Any:
    """Of the gate, up and down layers. The first two are plain, and are one kernel with swiglu."""
    call, x, ingredients = _prepared(x, layers[:2], dtype)
    call.activates = True
    gate, up = call.apply((x,), ingredients)
    out, call.gated = call.gated, None
    return project_gated(gate, up, "silu", layers[2], dtype, out)


def _prepared(
    x: Tensor, layers: Sequence[Layer], dtype: torch.dtype
) -> tuple["_Call", Tensor, Sequence[Tensor]]:
    """The call, its input, and the tensors that it keeps to get that input again."""
    if any(layer.a is not None for layer in layers):
        recipe = inputs.recipe_for(x)
    else:
        x = cast(x, dtype)
        trained = any(layer.weight.requires_grad for layer in layers)
        recipe = inputs.as_it_is(x) if trained else inputs.unneeded(x)
    return _Call(_lowered(layers, dtype), dtype, x.shape, recipe.function), x, recipe.tensors


def _lowered(layers: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    return [Layer(cast(each.weight, dtype), cast(each.bias, dtype), *each[2:]) for each in layers]


@dataclass
class _Call:
    layers: Sequence[Layer]
    """Until the results are computed. After that, tensors are held only by autograd."""
    dtype: torch.dtype
    shape: torch.Size
    remake: Any
    """Gives the input from the tensors that were kept for that."""
    kind: str | None = None
    """The activation, if the input is a gate's output."""
    activates: bool = False
    """Whether the layers are SwiGLU's gate and up, and their product is to apply it as well."""
    gated: Tensor | None = None
    """SwiGLU's result, on its way from the call that activates to the next one."""
    branches: Sequence[lora.Branch] = ()
    postpones: bool = False
    """Whether the node only saves, so that checkpointing need not repeat its one product."""

    def apply(self, given: Sequence[Tensor], ingredients: Sequence[Tensor]) -> Any:
        self.branches = lora.branches_of(self.layers)
        parameters = [each for layer in self.layers for each in layer[:_FIELDS]]
        kept = (*ingredients, *parameters)
        with compat.without_autocast(given[0]):
            return _Projections.apply(self, kept, *given, *parameters)

    def blank(self, like: Tensor) -> Tensor:
        return nodes.blank(like, (*self.shape[:-1], self.layers[0].weight.shape[0]), self.dtype)

    def results(self, given: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's, and what the adapters keep for the backward pass."""
        layers, self.layers = self.layers, ()
        x, self.gated = self.gated, None
        if x is None:
            x = matrices.rows(self.remake(*given) if self.kind else given[0], self.dtype)
        small: list[Tensor] = []
        if self.activates:
            self.gated, *outs = ops.linear_swiglu(x, *(layer.weight for layer in layers))
        else:
            terms = [[(x, layer.weight.t())] for layer in layers]
            small = [each for branch in self.branches for each in branch.forward(x, layers, terms)]
            outs = sums.each(terms, [layer.bias for layer in layers])
        return [matrices.reshaped(out, self.shape) for out in outs], small


class _Projections(nodes.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, kept: Sequence[Any], *tensors: Any) -> tuple[Tensor, ...]:
        given = tensors[: -_FIELDS * len(call.layers)]
        outs, small = ([call.blank(given[0])], ()) if call.postpones else call.results(given)

        ctx.call, ctx.scope = call, scope.current.get()
        ctx.given, ctx.small = len(given), len(small)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*small, *kept)
        if not any(ctx.needs_input_grad[2 : 2 + len(given)]):
            pairs = zip(outs, _by_layer(ctx.needs_input_grad[2 + len(given) :]), strict=True)
            ctx.mark_non_differentiable(*(out for out, needs in pairs if not any(needs)))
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
        saved, count = ctx.saved_tensors, _FIELDS * len(grads)
        self.small = lora.shares(self.call.branches, saved[: ctx.small])
        self.ingredients = saved[ctx.small : -count]
        self.layers: list[Any] = [Layer(*each) for each in _by_layer(saved[-count:])]
        self.grads: list[Any] = [g if g is None else g.reshape(-1, g.shape[-1]) for g in grads]
        self.needs = ctx.needs_input_grad[2:]
        self.given: int = ctx.given
        self._x: Tensor | None = None
        self._wanted = [
            (False,) * _FIELDS if grad is None else needs
            for grad, needs in zip(grads, _by_layer(self.needs[self.given :]), strict=True)
        ]
        self._found: list[list[Tensor | None]] = [[None] * _FIELDS for _ in grads]

    @property
    def x(self) -> Tensor:
        if self._x is None:
            self._x = matrices.rows(self.call.remake(*self.ingredients), self.call.dtype)
        return self._x

    def fused(self) -> list[Tensor | None]:
        """The input's gradient comes first, since a gate's kernel then gives x as well."""
        needs_input, dx, terms, waiting = any(self.needs[: self.given]), None, [], []
        for branch, kept in zip(self.call.branches, self.small, strict=True):
            low, a = branch.low_gradient(self.grads, kept), kept[1]
            self._find_b(branch, kept[0])
            if branch.dropout:
                dropped, mask = branch.dropped_again(self.x)
                self._find_a(branch, low, dropped)
                del dropped
                dx = branch.through_mask(low @ a, mask, dx) if needs_input else None
            else:
                terms.append((low, a))
                waiting.append((branch, low))
        given = self._in_one_kernel() if needs_input else [None] * self.given
        if given is None:
            pairs = zip(self.grads, self.layers, strict=True)
            terms += [(grad, layer.weight) for grad, layer in pairs if grad is not None]
            dx = sums.one(terms) if dx is None else sums.add(terms, dx)
            given = self._through_gate(dx, bool(waiting))
        del dx
        for branch, low in waiting:
            self._find_a(branch, low, self.x)
        for grad, wanted, found in zip(self.grads, self._wanted, self._found, strict=True):
            found[_WEIGHT] = grad.t() @ self.x if wanted[_WEIGHT] else None
            found[_BIAS] = grad.sum(0) if wanted[_BIAS] else None
        return [*given, *(each for found in self._found for each in found)]

    def _find_a(self, branch: lora.Branch, low_gradient: Tensor, x: Tensor) -> None:
        whole = matrices.gradient(low_gradient, x, self.layers[branch.members[0]].a.dtype)
        pieces = matrices.pieces(whole, branch.ranks, 0)
        for index, rows in zip(branch.members, pieces, strict=True):
            if self._wanted[index][_A]:
                self._found[index][_A] = rows

    def _find_b(self, branch: lora.Branch, low: Tensor) -> None:
        for index, columns in zip(branch.members, branch.columns(low), strict=True):
            if self._wanted[index][_B]:
                dtype = self.layers[index].b.dtype
                self._found[index][_B] = matrices.gradient(self.grads[index], columns, dtype)

    def _in_one_kernel(self) -> Sequence[Tensor] | None:
        """The gradients of SwiGLU's gate and up, if the layer's product can give them itself."""
        call = self.call
        if call.kind != "silu" or call.branches:
            return None
        if not all(each.dtype is call.dtype and each.is_contiguous() for each in self.ingredients):
            return None
        dy, weight = self.grads[0], self.layers[0].weight
        if not epilogues.pay(dy, weight.shape[1], call.dtype):
            return None
        gate, up = (matrices.rows(each, call.dtype) for each in self.ingredients)
        *grads, self._x = ops.swiglu_linear_backward(dy, weight, gate, up)
        return [each.view(call.shape) for each in grads]

    def _through_gate(self, dx: Tensor, adapters_wait: bool) -> Sequence[Tensor]:
        """The gradients of the given tensors, which without a gate is dx itself."""
        call = self.call
        if call.kind is None:
            return [dx.view(call.shape)]
        gate, up = self.ingredients
        with_x = self._x is None and (adapters_wait or self._wanted[0][_WEIGHT])
        dy = cast(dx, gate.dtype).view(call.shape)
        *grads, x = inputs.gate_gradients(dy, gate, up, call.kind, with_x)
        if x is not None:
            self._x = matrices.rows(x, call.dtype)
        return list(grads)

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
