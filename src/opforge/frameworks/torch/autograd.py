"""Gradients: the contract's backward rules, and the differentiated reference for the rest."""

import functools
import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from opforge.contract.gradients import Backward
from opforge.errors import Error
from opforge.frameworks.torch import compat
from opforge.frameworks.torch.runners import as_result, as_tuple
from opforge.runtime import scope
from opforge.runtime.implementations import REFERENCE
from opforge.runtime.registry import Operator


class _Kept(NamedTuple):
    """How the calls that need the same gradients keep what their backward pass uses."""

    backward: Backward
    names: list[str]
    """Those of the tensors, then those of the rest."""
    tensors: Callable[[Sequence[Any]], Sequence[Any]]
    """Picks them out of the arguments and outputs."""
    rest: Callable[[Sequence[Any]], Sequence[Any]]


class Gradients:
    """Differentiates one operator."""

    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        self._operator = operator
        self._contract = contract = operator.folder.contract
        self._ops = ops
        self._saved_count = len(contract.outputs) - len(contract.returned)
        self._kept: dict[tuple[bool, ...], _Kept] = {}
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._node: Any = type(contract.name, (compat.Function,), methods)

    def needed(self, args: Sequence[Any]) -> bool:
        return torch.is_grad_enabled() and any(
            args[index] is not None and args[index].requires_grad
            for index in self._contract.tensors
        )

    def recorder(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A function that gives run(*args), with a node in the autograd graph."""
        if self._contract.overwritten:
            return self._refuse
        return functools.partial(self._node.apply, run)

    def _refuse(self, *args: Any) -> Any:
        raise Error(
            f"{self._contract.name} overwrites an argument, so it has no gradient",
            fix="call it under torch.no_grad(), or detach its arguments",
        )

    def has_tangent(self, args: Sequence[Any]) -> bool:
        return compat.forward_mode_possible() and any(
            args[index] is not None
            and forward_ad.unpack_dual(args[index], level=0).tangent is not None
            for index in self._contract.tensors
        )

    def run_reference(self, args: Sequence[Any], purpose: str) -> tuple[torch.Tensor, ...]:
        """The reference's outputs, in a way that PyTorch can differentiate."""
        reference, name = self._operator.reference(), self._contract.name
        if reference is None:
            raise Error(
                f"{name} has no {purpose}", fix=f"add {self._operator.folder.path}/reference.py"
            )
        policy, package = scope.current.get().policy, self._operator.package
        if reason := policy.why_no_derivative(self._operator.own[-1]):
            raise Error(f"{name} has no {purpose} but through its reference", found=reason)
        outputs = as_tuple(self._contract.invoke(reference, args))
        if not compat.are_fake(outputs):
            scope.current.get().record(scope.Record(name, package, REFERENCE))
        return outputs

    def through_reference(self, args: Sequence[Any], purpose: str) -> Any:
        """The call's result, made of PyTorch's own operators."""
        outputs = self.run_reference(args, purpose)
        return as_result(
            [output.clone(memory_format=torch.contiguous_format) for output in outputs]
        )

    def _forward(self, ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
        """Every call in training pays for each line here; benchmarks/calls.py measures it."""
        result = run(*args)
        values = args + result if type(result) is tuple else (*args, result)
        if self._saved_count:
            ctx.mark_non_differentiable(*values[-self._saved_count :])
        kept = self._kept.get(ctx.needs_input_grad) or self._keep(ctx.needs_input_grad)
        ctx.save_for_backward(*kept.tensors(values))
        ctx.rest = kept, kept.rest(values), scope.current.get()
        return result

    def _keep(self, needs_grad: tuple[bool, ...]) -> _Kept:
        contract = self._contract
        needs = itertools.compress(contract.names, needs_grad[1:])
        backward = Backward(contract, list(needs), by_reference=True)
        tensors = {
            name: index
            for name, index in backward.kept.items()
            if index in contract.tensors or name in contract.outputs
        }
        rest = {name: index for name, index in backward.kept.items() if name not in tensors}
        pickers = _picker([*tensors.values()]), _picker([*rest.values()])
        return self._kept.setdefault(needs_grad, _Kept(backward, [*tensors, *rest], *pickers))

    def _backward(self, ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        contract, (kept, rest, forward_scope) = self._contract, ctx.rest
        backward, grads = kept.backward, grads[: len(contract.returned)]
        values = dict(zip(kept.names, (*ctx.saved_tensors, *rest), strict=True))
        with scope.resumed(forward_scope):
            gradients = backward.run(self._ops, values, grads)
            if backward.unruled:
                gradients |= self._differentiate_reference(values, backward.unruled, grads)
        return None, *[gradients[n] if n in backward.needs else None for n in contract.names]

    def _differentiate_reference(
        self, values: dict[str, Any], targets: list[str], grads: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        wanted = [
            i for i, grad in enumerate(grads) if grad.is_floating_point() or grad.is_complex()
        ]

        def reference(*primals: torch.Tensor) -> list[torch.Tensor]:
            given = values | dict(zip(targets, primals, strict=True))
            args = [given[name] for name in self._contract.names]
            outputs = self.run_reference(args, f"backward rule for {', '.join(targets)}")
            return [outputs[index] for index in wanted]

        gradients = _vjp(reference, [values[name] for name in targets], [grads[i] for i in wanted])
        return dict(zip(targets, gradients, strict=True))


def _picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _vjp(
    function: Callable[..., list[torch.Tensor]],
    primals: list[torch.Tensor],
    grads: list[torch.Tensor],
) -> Sequence[torch.Tensor | None]:
    # Only torch.func.vjp works inside a transform, and only autograd.grad under saved-tensor hooks.
    if compat.is_transformed([*primals, *grads]):
        return torch.func.vjp(function, *primals)[1](grads)  # type: ignore[no-any-return]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep two arguments apart when they are one tensor, or one derives from the other.
        leaves = [primal.view_as(primal).requires_grad_() for primal in primals]
        pairs = [
            pair for pair in zip(function(*leaves), grads, strict=True) if pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(primals)
    outputs, used = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, used, create_graph=create_graph, allow_unused=True)
