"""Calls outside a graph."""

import functools
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import mindspore as ms
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _pynative_executor

from opforge.contract import Contract, Tensor
from opforge.contract.backward import gradient_names
from opforge.contract.signature import Kind
from opforge.frameworks.mindspore import bridge, gradients
from opforge.frameworks.mindspore.calls import MINDSPORE_DTYPES, eager_values, mindspore_value
from opforge.frameworks.mindspore.choice import choose
from opforge.runtime import registry, scope

MAX_PREPARED = 1024
"""For each operator. The oldest go first."""

# What calling a Custom comes to, less four Python frames.
_run = _pynative_executor._executor.run_op_async
_requires_grad = _pynative_executor._executor.requires_grad

_one_at_a_time = threading.RLock()
"""Two threads that call one custom operator at once can be given each other's inputs."""


class Prepared(NamedTuple):
    """What every call with the same shapes, dtypes, scalars and policy shares."""

    custom: Any
    script: Any
    inputs: list[int]
    tensors: Callable[[Sequence[Any]], Sequence[Any]]
    """Picks the inputs out of the arguments."""
    differentiable: list[str]
    record: scope.Record


class Eager:
    def __init__(self, operator: registry.Operator, ops: ModuleType) -> None:
        self.operator = operator
        self.contract = contract = operator.folder.contract
        self.ops = ops
        self._prepared: dict[Any, Prepared] = {}
        self._key = _key_function(contract)
        self._plain = not (
            contract.overwritten
            or contract.bounded
            or any(parameter.launch_only for parameter in contract.parameters)
        )

    def call(self, args: Sequence[Any]) -> Any:
        """A plain call that has been seen before does as little as it can."""
        here = scope.current.get()
        key = self._key(here.policy_key, len(registry.additions), *args)
        prepared = self._prepared.get(key)
        if prepared is None or not self._plain or _requires_grad():
            return self._call_in_full(key, here, args)
        with _one_at_a_time:
            made = _run(prepared.custom, "Custom", (prepared.script, *prepared.tensors(args)))
        if here.traces:
            here.record(prepared.record)
        return made[: len(self.contract.returned)] if type(made) is tuple else (made,)

    def _call_in_full(self, key: Any, here: scope.Scope, args: Sequence[Any]) -> Any:
        contract = self.contract
        values = eager_values(contract, args)
        prepared = self._prepared.get(key) or self._prepare(key, values, here)
        args = [
            a if type(v) is Tensor else mindspore_value(v)
            for a, v in zip(args, values, strict=True)
        ]
        for index in contract.overwritten:
            if values[index] and not _is_whole(args[index]):
                name = contract.names[index]
                problem = f"{name} is overwritten, and MindSpore cannot write through such a view"
                raise contract.refusal(problem, values)

        if prepared.differentiable and _requires_grad():
            results = _recorded(self, prepared, args)
        else:
            results = self.launch(prepared, args)
        here.record(prepared.record)
        if contract.overwritten:
            written = bridge.overwritten_indices(contract, values)
            for index, contents in zip(written, results[len(contract.outputs) :], strict=True):
                args[index].copy_(contents)  # assign refuses a view; in a graph, this does nothing.
        return results[: len(contract.returned)] + (None,) * len(contract.overwritten)

    def launch(self, prepared: Prepared, args: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs, then the overwritten tensors' new contents."""
        contract = self.contract
        inputs = [
            args[index]
            if (kind := contract.parameters[index].kind) is Kind.TENSOR
            else bridge.launch_only_input(kind, args[index])
            for index in prepared.inputs
        ]
        with _one_at_a_time:
            made = _run(prepared.custom, "Custom", (prepared.script, *inputs))
        results = [*made] if isinstance(made, tuple) else [made]
        for name in contract.bounded:
            index, length = contract.outputs.index(name), results.pop(len(contract.outputs))
            results[index] = results[index][: int(length.asnumpy()[0])]
        return tuple(results)

    def _prepare(self, key: Any, values: list[Any], here: scope.Scope) -> Prepared:
        operator, contract = self.operator, self.contract
        kernel, outputs = choose(operator, values, here.policy)
        results = bridge.results(contract, values, outputs)
        inputs = bridge.input_indices(contract, values)
        prepared = Prepared(
            _custom_operator(tuple((each.shape, each.dtype) for each in results)),
            bridge.make_script(contract, values, outputs, [kernel]),
            inputs,
            itemgetter(*inputs) if len(inputs) > 1 else itemgetter(slice(inputs[0], inputs[0] + 1)),
            gradients.differentiable(contract, values),
            scope.Record(operator.name, operator.package, kernel.id),
        )
        if len(self._prepared) >= MAX_PREPARED:
            self._prepared = dict(list(self._prepared.items())[MAX_PREPARED // 2 :])
        self._prepared[key] = prepared
        return prepared


def _is_whole(tensor: Any) -> bool:
    """Whether it is all of its memory, in order. On the CPU, copy_ goes wrong for any other."""
    size = tensor.nbytes
    return not size or bool(tensor.is_contiguous() and tensor.untyped_storage().nbytes() == size)


def _key_function(contract: Contract) -> Any:
    """Gives all that a choice depends on, from arguments that have not been checked yet."""
    parts = []
    for index, parameter in enumerate(contract.parameters):
        arg = f"a{index}"
        if parameter.kind is Kind.TENSOR:
            # A dtype's own hash is slow, so those that stay alive are known by their address.
            known = f"({arg}._shape, dtypes.get(id({arg}._dtype)) or str({arg}.dtype))"
            parts.append(f"{known} if isinstance({arg}, tensor) else type({arg})")
        elif parameter.launch_only:
            # An implementation that is older than the parameter takes only its default.
            parts.append(f"({arg} is None, parameters[{index}].is_default({arg}))")
        else:
            # Equality alone would take -0.0 for 0.0, and True for 1.
            parts.append(f"{arg} if type({arg}) is float and {arg} else (type({arg}), repr({arg}))")
    names = ", ".join(f"a{index}" for index in range(len(parts)))
    source = f"lambda policy, additions, {names}: (policy, additions, {', '.join(parts)})"
    dtypes = {id(theirs): ours.name for ours, theirs in MINDSPORE_DTYPES.items()}
    return eval(source, {"tensor": ms.Tensor, "dtypes": dtypes, "parameters": contract.parameters})


@functools.lru_cache(MAX_PREPARED)
def _custom_operator(results: tuple[Any, ...]) -> Any:
    """MindSpore compiles and keeps each one, so calls that give the same results share it."""
    made = [Tensor(shape, dtype) for shape, dtype in results]
    return bridge.custom_operator(repr(made), made)


def _recorded(eager: Eager, prepared: Prepared, args: Sequence[Any]) -> Any:
    contract, given = eager.contract, list(args)
    # mindspore.grad says that every input needs a gradient, and then prunes the nodes that lead to
    # none that it was asked for. So a missing rule is reported by a node of its own.
    for name in gradients.without_rule(contract, prepared.differentiable):
        index = contract.names.index(name)
        given[index] = _Refusal.apply(args[index], functools.partial(_refuse, contract, name))
    results = _Call.apply(*given, functools.partial(_forward, eager, prepared))
    return results if isinstance(results, tuple) else (results,)


class _Call(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        return args[-1](ctx, args[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        contract = ctx.eager.contract
        wanted = zip(contract.names, ctx.needs_input_grad, strict=False)
        needs = frozenset(name for name, needed in wanted if needed and name in ctx.differentiable)
        available = {"ops": ctx.eager.ops, "needs": needs, **ctx.scalars}
        available.update(zip(ctx.kept, ctx.saved_tensors, strict=True))
        available.update(zip(gradient_names(contract.returned), grads, strict=False))

        found = {name: ms.ops.zeros(*spec) for name, spec in ctx.unruled.items() if name in needs}
        with scope.resumed(ctx.scope):
            for rule in gradients.usable_rules(contract):
                if not needs.isdisjoint(rule.targets):
                    found |= rule.apply(available)
        return (*[found.get(name) if name in needs else None for name in contract.names], None)


def _forward(eager: Eager, prepared: Prepared, ctx: Any, args: Sequence[Any]) -> Any:
    contract = eager.contract
    results = eager.launch(prepared, args)
    used = {name for rule in gradients.usable_rules(contract) for name in rule.uses}
    pairs = zip(contract.names + contract.outputs, (*args, *results), strict=False)
    values = {name: value for name, value in pairs if name in used}
    ctx.kept = [name for name, value in values.items() if isinstance(value, ms.Tensor)]
    ctx.save_for_backward(*[values.pop(name) for name in ctx.kept])
    ctx.scalars, ctx.differentiable = values, prepared.differentiable
    ctx.unruled = {  # Their nodes run only if they are sent something.
        name: (arg.shape, arg.dtype)
        for name, arg in zip(contract.names, args, strict=True)
        if name in gradients.without_rule(contract, prepared.differentiable)
    }
    ctx.eager, ctx.scope = eager, scope.current.get()
    return results if len(results) > 1 else results[0]


class _Refusal(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Any, refuse: Any) -> Any:
        ctx.refuse = refuse
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        ctx.refuse()


def _refuse(contract: Contract, name: str) -> None:
    raise gradients.missing_rule(contract, name)
