"""Calls outside a graph."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import mindspore as ms

from opforge.contract import Tensor
from opforge.contract.signature import Kind
from opforge.frameworks.mindspore import bridge, compat, gradients
from opforge.frameworks.mindspore.calls import (
    OWN_DTYPES,
    eager_values,
    make_call,
    mindspore_value,
    mixed_precision,
)
from opforge.frameworks.mindspore.graph import Node
from opforge.runtime import _caller, scope, script, selection
from opforge.runtime.adapter import FRESH_ALIGNMENT, Call
from opforge.runtime.kernel import Kernel
from opforge.runtime.registry import Operator
from opforge.runtime.site import Chosen, Site

_one_at_a_time = threading.RLock()
"""Two threads that call one custom operator at once can be given each other's inputs."""

_BY_ADDRESS = {id(theirs): ours for theirs, ours in OWN_DTYPES.items()}
"""A dtype's own hash is slow, so those that stay alive are known by their address."""


def _describe(tensor: Any) -> Any:
    """A tensor may have no memory yet. The launch, which comes later, sees to alignment."""
    shape, dtype = compat.shape_and_dtype(tensor)
    return FRESH_ALIGNMENT, shape, None, _BY_ADDRESS.get(id(dtype)) or OWN_DTYPES[dtype], 1, 0


_HOST = _caller.host(ms.Tensor, _describe, OWN_DTYPES, scope.current.get)


class Eager(Site):
    """A call gives a tuple: the outputs, then None for each overwritten argument."""

    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        super().__init__(operator, _HOST)
        self.ops = ops

    def which(self, /, *args: Any, **kwargs: Any) -> selection.Choice:
        given = eager_values(self.contract, self.contract.bind(*args, **kwargs))
        values, _ = mixed_precision(self.contract, given)
        call = make_call(values, self.contract.infer(values))
        return selection.explain(self.operator, call, scope.current.get().policy)

    def choose(self, *args: Any) -> Chosen:
        given = eager_values(self.contract, args)
        values, casts = mixed_precision(self.contract, given)
        call = make_call(values, self.contract.infer(values))
        winner, _, record = self.select(call)
        if not compat.has_own_nodes:
            return Chosen(self._as_in_a_graph(given), record)
        run = _Runner(self, call, selection.loaded([winner], call)).function()
        return Chosen(functools.partial(_after_casts, run, casts) if casts else run, record)

    def irregular(self, *args: Any) -> Any:
        pairs = zip(args, eager_values(self.contract, args), strict=True)
        plain = [arg if type(value) is Tensor else mindspore_value(value) for arg, value in pairs]
        unchanged = [*map(type, plain)] == [*map(type, args)]
        return (self.run_uncached if unchanged else self.compiled.run)(*plain)

    def _as_in_a_graph(self, values: list[Any]) -> Callable[..., Any]:
        def node(values: list[Any]) -> Callable[..., Any]:
            made = Node(self.operator, self.ops, values, scope.current.get().policy)
            return functools.partial(compat.uncast, made.function())

        if any(each.launch_only for each in self.contract.parameters):  # A node fixes these too.
            return lambda *args: node(eager_values(self.contract, args))(*args)
        return node(values)


class _Runner:
    """What every call with the same shapes, dtypes, scalars and policy shares."""

    def __init__(self, site: Eager, call: Call, kernels: dict[str, Kernel]) -> None:
        values, outputs = call.values, call.outputs
        self.contract = contract = site.contract
        self.ops = site.ops
        results = script.results(contract, values, outputs)
        self._custom = _custom_operator(tuple((each.shape, each.dtype) for each in results))
        self._script = bridge.make_script(contract, values, outputs, kernels)
        self._inputs = bridge.input_indices(contract, values)
        self._written = [index for index in contract.overwritten if values[index] is not None]
        self.backward = gradients.backward(contract, gradients.differentiable(contract, values))

    def function(self) -> Callable[..., Any]:
        """A plain call does as little as it can."""
        contract, custom, text, in_full = self.contract, self._custom, self._script, self._in_full
        launch_only = any(each.launch_only for each in contract.parameters)
        if contract.overwritten or contract.bounded or launch_only:
            return in_full
        count = len(contract.returned)
        is_input = [index in self._inputs for index in range(len(contract.names))]

        def run(*args: Any) -> Any:
            if compat.requires_grad():
                return in_full(*args)
            with _one_at_a_time:
                made = compat.run(custom, "Custom", (text, *itertools.compress(args, is_input)))
            return made[:count] if type(made) is tuple else (made,)

        return run

    def launch(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs, then the overwritten tensors' new contents."""
        contract = self.contract
        inputs = [
            args[index]
            if (kind := contract.parameters[index].kind) is Kind.TENSOR
            else bridge.launch_only_input(kind, args[index])
            for index in self._inputs
        ]
        with _one_at_a_time:
            made = compat.run(self._custom, "Custom", (self._script, *inputs))
        results = [*made] if isinstance(made, tuple) else [made]
        for name in contract.bounded:
            index, length = contract.outputs.index(name), results.pop(len(contract.outputs))
            results[index] = results[index][: int(length.asnumpy()[0])]
        return tuple(results)

    def _in_full(self, *args: Any) -> Any:
        contract = self.contract
        for index in self._written:
            if not _is_whole(args[index]):
                name = contract.names[index]
                problem = f"{name} is overwritten, and MindSpore cannot write through such a view"
                raise contract.refusal(problem, eager_values(contract, args))
        recorded = self.backward.needs and compat.requires_grad()
        results = _recorded(self, args) if recorded else self.launch(args)
        for index, contents in zip(self._written, results[len(contract.outputs) :], strict=True):
            args[index].copy_(contents)  # assign refuses a view; in a graph, this does nothing.
        return results[: len(contract.returned)] + (None,) * len(contract.overwritten)


def _after_casts(run: Callable[..., Any], casts: dict[int, Any], *args: Any) -> Any:
    return run(*[arg.astype(casts[i]) if i in casts else arg for i, arg in enumerate(args)])


def _is_whole(tensor: Any) -> bool:
    """Whether it is all of its memory, in order. On the CPU, copy_ goes wrong for any other."""
    size = tensor.nbytes
    return not size or bool(tensor.is_contiguous() and tensor.untyped_storage().nbytes() == size)


@functools.lru_cache(1024)
def _custom_operator(results: tuple[Any, ...]) -> Any:
    """MindSpore compiles and keeps each one, so calls that give the same results share it."""
    made = [Tensor(shape, dtype) for shape, dtype in results]
    return bridge.custom_operator(repr(made), made)


def _recorded(runner: _Runner, args: Sequence[Any]) -> Any:
    contract, given = runner.contract, list(args)
    # mindspore.grad says that every input needs a gradient, and then prunes the nodes that lead to
    # none that it was asked for. So a missing rule is reported by a node of its own.
    for name in runner.backward.unruled:
        index = contract.names.index(name)
        given[index] = _Refusal.apply(
            args[index], functools.partial(gradients.missing_rule, contract, name)
        )
    results = _Call.apply(*given, runner)
    return results if isinstance(results, tuple) else (results,)


class _Call(compat.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *given, runner = args
        results, backward = runner.launch(given), runner.backward
        values = (*given, *results)
        kept = {name: values[index] for name, index in backward.kept.items()}
        ctx.tensors = [name for name, value in kept.items() if isinstance(value, ms.Tensor)]
        ctx.save_for_backward(*map(kept.pop, ctx.tensors))
        ctx.unruled = {  # Their nodes run only if they are sent something.
            name: (arg.shape, arg.dtype)
            for name, arg in zip(runner.contract.names, given, strict=True)
            if name in backward.unruled
        }
        ctx.rest, ctx.runner, ctx.scope = kept, runner, scope.current.get()
        return results if len(results) > 1 else results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        runner, contract = ctx.runner, ctx.runner.contract
        wanted = itertools.compress(contract.names, ctx.needs_input_grad)
        needs = runner.backward.needs.intersection(wanted)
        kept = dict(zip(ctx.tensors, ctx.saved_tensors, strict=True), **ctx.rest)
        with scope.resumed(ctx.scope):
            found = gradients.backward(contract, needs).run(runner.ops, kept, grads)
        found |= {name: ms.ops.zeros(*spec) for name, spec in ctx.unruled.items() if name in needs}
        return (*[found.get(name) if name in needs else None for name in contract.names], None)


class _Refusal(compat.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Any, make_error: Any) -> Any:
        ctx.make_error = make_error
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        raise ctx.make_error()
