"""Calls outside a graph."""

import functools
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import mindspore as ms
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _pynative_executor

from opforge.contract import Contract, Tensor
from opforge.contract.backward import gradient_names
from opforge.contract.signature import Kind
from opforge.frameworks.mindspore import bridge, gradients
from opforge.frameworks.mindspore.calls import eager_values
from opforge.frameworks.mindspore.choice import choose
from opforge.runtime import registry, scope

MAX_PREPARED = 1024
"""For each operator. The oldest go first."""

_one_at_a_time = threading.RLock()
"""Two threads that call one custom operator at once can be given each other's inputs."""


class Prepared(NamedTuple):
    """What every call with the same shapes, dtypes, scalars and policy shares."""

    custom: Any
    script: Any
    inputs: list[int]
    differentiable: list[str]
    record: scope.Record


class Eager:
    def __init__(self, operator: registry.Operator, ops: ModuleType) -> None:
        self.operator = operator
        self.contract = operator.folder.contract
        self.ops = ops
        self._prepared: dict[Any, Prepared] = {}

    def __call__(self, *args: Any) -> Any:
        contract, here = self.contract, scope.current.get()
        values = eager_values(contract, args)
        planned = map(_key, contract.parameters, values)
        key = (here.policy_key, len(registry.additions), *planned)
        prepared = self._prepared.get(key) or self._prepare(key, values, here)
        args = tuple(a if type(v) is Tensor else v for a, v in zip(args, values, strict=True))

        for index in contract.overwritten:
            if values[index] and not _is_whole(args[index]):
                name = contract.names[index]
                problem = f"{name} is overwritten, and MindSpore cannot write through such a view"
                raise contract.refusal(problem, values)

        if prepared.differentiable and _pynative_executor.requires_grad():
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
            made = prepared.custom(prepared.script, *inputs)
        results = [*made] if isinstance(made, tuple) else [made]
        for name in contract.bounded:
            index, length = contract.outputs.index(name), results.pop(len(contract.outputs))
            results[index] = results[index][: int(length.asnumpy()[0])]
        return tuple(results)

    def _prepare(self, key: Any, values: list[Any], here: scope.Scope) -> Prepared:
        operator, contract = self.operator, self.contract
        kernel, outputs = choose(operator, values, here.policy)
        results = bridge.results(contract, values, outputs)
        prepared = Prepared(
            _custom_operator(tuple((each.shape, each.dtype) for each in results)),
            bridge.make_script(contract, values, outputs, [kernel]),
            bridge.input_indices(contract, values),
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


def _key(parameter: Any, value: Any) -> Any:
    if type(value) is Tensor:
        return value.shape, value.dtype
    return value is None if parameter.launch_only else repr(value)  # -0.0 is not 0.0.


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
