"""Gradients: the contract's backward rules, and the differentiated reference for the rest."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from opforge.contract.gradients import Backward
from opforge.errors import Error
from opforge.frameworks.torch import compat, nodes
from opforge.frameworks.torch.runners import as_result
from opforge.frameworks.torch.state import snapshot
from opforge.project.kernels import REFERENCE
from opforge.runtime import scope
from opforge.runtime.registry import Operator

_GAP = object()


@dataclass(frozen=True, slots=True)
class _Kept:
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
        self._general = bool(contract.lists or contract.overwritten or contract.optional)
        forward = self._general_forward if self._general else self._forward()
        backward = self._general_backward if self._general else self._backward
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._node: Any = type(contract.name, (nodes.Function,), methods)

    def needed(self, args: Sequence[Any]) -> bool:
        tensors = self._contract.each_tensor(args)
        return torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in tensors)

    def recorder(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A function that gives run(*args), with a node in the autograd graph."""
        return functools.partial(self._record if self._general else self._node.apply, run)

    def has_tangent(self, args: Sequence[Any]) -> bool:
        # Asking leaves an alias in a traced graph. Inductor retraces an overwriting call, on bare
        # fake tensors, and fails if the graph has grown.
        bare = type(self._contract.leading_tensor(args)).__name__ == "FakeTensor"
        if bare and self._contract.overwritten and not compat.forward_mode_active():
            return False
        return compat.forward_mode_possible() and any(
            forward_ad.unpack_dual(tensor, level=0).tangent is not None
            for _, tensor in self._contract.each_tensor(args)
        )

    def run_reference(self, args: Sequence[Any], purpose: str) -> tuple[Any, ...]:
        """The reference's outputs, in a way that PyTorch can differentiate."""
        reference, name = self._operator.reference(), self._contract.name
        if reference is None:
            raise Error(
                f"{name} has no {purpose}", fix=f"add {self._operator.folder.path}/reference.py"
            )
        policy, package = scope.current.get().policy, self._operator.package
        if reason := policy.why_no_derivative(self._operator.own[-1]):
            raise Error(f"{name} has no {purpose} but through its reference", found=reason)
        outputs = self._contract.as_outputs(self._contract.invoke(reference, args))
        if not compat.are_fake(outputs):
            scope.current.get().record(scope.Record(name, package, REFERENCE))
        return outputs

    def through_reference(self, args: Sequence[Any], purpose: str) -> Any:
        """The call's result, made of PyTorch's own operators."""
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        outputs = self.run_reference(args, purpose)
        return as_result([None if output is None else copy(output) for output in outputs])

    def _forward(self) -> Callable[..., Any]:
        saved_count, known, keep = self._saved_count, self._kept.get, self._keep
        current_scope = scope.current.get

        # Every call in training pays for each line here; benchmarks/calls.py measures it.
        def forward(ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
            result = run(*args)
            values = args + (result if type(result) is tuple else (result,))
            if saved_count:
                _set_apart(ctx, result[:-saved_count], result[-saved_count:])
            kept = known(ctx.needs_input_grad) or keep(ctx.needs_input_grad)
            ctx.save_for_backward(*kept.tensors(values))
            ctx.rest = kept, kept.rest(values), current_scope()
            return result

        return forward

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
        kept, rest, forward_scope = ctx.rest
        values = dict(zip(kept.names, (*ctx.saved_tensors, *rest), strict=True))
        with scope.resumed(forward_scope):
            gradients = self._gradients(ctx, kept.backward, values, grads)
        needs = kept.backward.needs
        return None, *[gradients[name] if name in needs else None for name in self._contract.names]

    def _record(self, run: Callable[..., Any], *args: Any) -> Any:
        """For lists, state or optional outputs. The node's inputs are the tensors that are read."""
        contract = self._contract
        for index, tensor in contract.each_tensor(args, contract.overwritten):
            if tensor.requires_grad or not contract.outputs:
                raise Error(
                    f"{contract.name}: {contract.names[index]} is overwritten, "
                    "so it has no gradient",
                    fix="call it under torch.no_grad(), or detach its arguments",
                )
        inputs = [tensor for _, tensor in contract.each_tensor(args, contract.read)]
        return self._node.apply(run, args, *inputs)

    def _general_forward(self, ctx: Any, run: Callable[..., Any], args: Any, *inputs: Any) -> Any:
        contract = self._contract
        owners = [contract.names[index] for index, _ in contract.each_tensor(args, contract.read)]
        needs = set(itertools.compress(owners, ctx.needs_input_grad[2:]))
        backward = Backward(contract, needs, by_reference=True)
        state = [index for index in contract.overwritten if contract.names[index] in backward.kept]
        before = contract.map_tensors(snapshot, args, state)

        result = run(*args)
        outputs = contract.as_outputs(result)
        if count := self._saved_count:
            _set_apart(
                ctx, outputs[:-count], [each for each in outputs[-count:] if each is not None]
            )
        values = (*before, *outputs)
        tensors, fill = _take_tensors({name: values[i] for name, i in backward.kept.items()})
        ctx.save_for_backward(*tensors)
        ctx.rest = backward, owners, fill, scope.current.get()
        return result

    def _general_backward(self, ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        contract, (backward, owners, fill, forward_scope) = self._contract, ctx.rest
        with scope.resumed(forward_scope):
            gradients = self._gradients(ctx, backward, fill(ctx.saved_tensors), grads)
        flat: list[torch.Tensor | None] = []
        for name, count in collections.Counter(owners).items():
            given = gradients[name] if name in backward.needs else None
            if given is None or contract.names.index(name) not in contract.lists:
                given = [given] * count
            elif not isinstance(given, list | tuple) or len(given) != count:
                raise Error(f"{contract.name}: the gradient of {name} must be a list of {count}")
            flat += given
        return None, None, *flat

    def _gradients(
        self, ctx: Any, backward: Backward, values: dict[str, Any], grads: Sequence[Any]
    ) -> dict[str, Any]:
        if self._saved_count:
            grads = _with_zeros(ctx, grads)
        gradients = backward.run(self._ops, values, grads)
        if backward.unruled:
            gradients |= self._differentiate_reference(values, backward.unruled, grads)
        return gradients

    def _differentiate_reference(
        self, values: dict[str, Any], targets: list[str], grads: Sequence[Any]
    ) -> dict[str, Any]:
        contract, purpose = self._contract, f"backward rule for {', '.join(targets)}"
        wanted = [
            i
            for i, grad in enumerate(grads)
            if grad is not None and (grad.is_floating_point() or grad.is_complex())
        ]
        primals, fill = _take_tensors({name: values[name] for name in targets})

        def reference(*leaves: torch.Tensor) -> list[torch.Tensor]:
            given = values | fill(leaves)
            args = [given[name] for name in contract.names]
            args = contract.map_tensors(torch.clone, args, contract.overwritten)
            outputs = self.run_reference(args, purpose)
            for index, state in contract.each_tensor(args, contract.overwritten):
                if state.requires_grad:
                    raise Error(
                        f"{contract.name} has no {purpose}, and a gradient through "
                        f"{contract.names[index]} would be lost",
                        fix="add a rule, or have the reference detach what it writes there",
                    )
            return [outputs[index] for index in wanted]

        return fill(_vjp(reference, primals, [grads[i] for i in wanted]))


def _take_tensors(
    values: dict[str, Any],
) -> tuple[list[torch.Tensor], Callable[[Iterable[Any]], dict[str, Any]]]:
    """The tensors among some values, and a function that puts others in their places.

    That function holds none of the tensors, which a node may keep only by saving them.
    """
    tensors: list[torch.Tensor] = []

    def take(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(take, value)]
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return _GAP
        return value

    return tensors, functools.partial(_fill, {name: take(value) for name, value in values.items()})


def _fill(gapped: dict[str, Any], tensors: Iterable[Any]) -> dict[str, Any]:
    left = iter(tensors)

    def fill(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(fill, value)]
        return next(left) if value is _GAP else value

    return {name: fill(value) for name, value in gapped.items()}


def _set_apart(ctx: Any, returned: Sequence[Any], saved: Sequence[torch.Tensor]) -> None:
    """Autograd would fill a gradient of zeros for each saved output, which may be gigabytes."""
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    ctx.returned = [None if t is None else (t.shape, t.dtype, t.device) for t in returned]


def _with_zeros(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    """The returned outputs' gradients, with zeros for an output that went unused."""
    return tuple(
        torch.zeros(like[0], dtype=like[1], device=like[2]) if grad is None and like else grad
        for grad, like in zip(grads, ctx.returned, strict=False)
    )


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
