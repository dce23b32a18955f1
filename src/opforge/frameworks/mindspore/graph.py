"""Calls in a graph: each becomes a small generated function that calls one custom operator."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import mindspore as ms

from opforge.contract import Contract, Tensor
from opforge.contract.backward import gradient_names
from opforge.contract.signature import Kind
from opforge.frameworks.arguments import Variable
from opforge.frameworks.mindspore import bridge, gradients, resizing
from opforge.frameworks.mindspore.calls import make_call, mindspore_value, mixed_precision
from opforge.frameworks.mindspore.shapes import infer_open, is_open
from opforge.frameworks.mindspore.source import make_function
from opforge.runtime import script, selection
from opforge.runtime.policy import Policy
from opforge.runtime.registry import Operator

_serial = itertools.count()
_CONVERSIONS = {Kind.INT: "int", Kind.FLOAT: "float", Kind.BOOL: "bool"}


class Node:
    """One call. In the code that it writes, argument N is aN, and result N is rN."""

    def __init__(self, operator: Operator, ops: ModuleType, values: list[Any], policy: Policy):
        self._contract = contract = operator.folder.contract
        values, self._casts = mixed_precision(contract, values)
        self._operator, self._ops, self._values, self._policy = operator, ops, values, policy
        self._outputs = infer_open(contract, values) if is_open(values) else contract.infer(values)
        call = make_call(values, self._outputs)
        self._kernels = selection.kernels(operator, call, policy, sizes_known=not is_open(values))
        self._leading = ["rule_id", "script"] if is_open(values) else ["script"]
        self._results = self._results_of(values, self._outputs)
        self._inputs = bridge.input_indices(contract, values)

    def function(self) -> Callable[..., Any]:
        """It takes every argument of the contract, by position."""
        contract, values = self._contract, self._values
        closure = {"ms": ms}
        closure["script"] = bridge.make_script(contract, values, self._outputs, self._kernels)
        identity = f"{self._operator.package}::{contract.name}#{next(_serial)}"
        if is_open(values):
            closure["rule_id"] = resizing.rule_id(self._infer, len(self._inputs))
            closure["custom"] = resizing.custom_operator(identity, self._results, self._backward())
        else:
            closure["custom"] = bridge.custom_operator(identity, self._results, self._backward())
        closure |= {f"dtype{index}": dtype for index, dtype in self._casts.items()}
        body = [f"a{index} = a{index}.astype(dtype{index})" for index in self._casts]
        for index in self._inputs:
            kind, name = contract.parameters[index].kind, f"a{index}"
            if type(values[index]) is Variable:
                dtype = "ms.float64" if kind is Kind.FLOAT else "ms.int64"
                body.append(f"{name} = ms.ops.scalar_to_tensor({name}, {dtype})")
            elif kind is not Kind.TENSOR:
                closure[f"constant{index}"] = bridge.launch_only_input(kind, values[index])
                body.append(f"{name} = constant{index}")
        body.append(f"{self._listed('r')} = custom({self._parameters()})")
        body += self._slices("r")
        copies = itertools.count(len(contract.outputs) + len(contract.bounded))
        returned = [f"r{index}" for index in range(len(contract.returned))]
        returned += [f"r{next(copies)}" if values[i] else "None" for i in contract.overwritten]
        body.append(f"return {', '.join(returned)},")
        return make_function("forward", _arguments(range(len(values))), body, closure)  # type: ignore[no-any-return]

    def _results_of(self, values: list[Any], outputs: Sequence[Tensor]) -> list[Tensor]:
        results = script.results(self._contract, values, outputs)
        return resizing.padded(results) if is_open(self._values) else results

    def _infer(self, *shapes: tuple[int, ...]) -> Sequence[Tensor]:
        """If sizes are open, MindSpore asks while it compiles, and again before each launch."""
        contract, values = self._contract, list(self._values)
        for index, shape in zip(self._inputs, shapes, strict=True):
            if index in contract.tensors:
                values[index] = Tensor(shape, values[index].dtype)
        if is_open(values):
            return self._results_of(values, infer_open(contract, values))
        outputs = contract.infer(values)
        selection.select(self._operator, make_call(values, outputs), self._policy)
        return self._results_of(values, outputs)

    def _backward(self) -> Any:
        """Every rule is in it. The compiler drops those whose gradients nobody asks for."""
        contract = self._contract
        needs = gradients.differentiable(contract, self._values)
        backward = gradients.backward(contract, needs)
        closure = {"ms": ms, "ops": self._ops, "needs": tuple(needs), "pick": _pick}
        variables = {"ops": "ops", "needs": "needs"}
        variables |= {name: f"r{index}" for index, name in enumerate(contract.outputs)}
        for index, (name, value) in enumerate(zip(contract.names, self._values, strict=True)):
            if type(value) is Variable:
                variables[name] = f"{_CONVERSIONS[contract.parameters[index].kind]}(a{index})"
            elif type(value) is Tensor:
                variables[name] = f"a{index}"
            else:
                variables[name] = f"constant{index}"
                closure[variables[name]] = mindspore_value(value)
        variables |= {name: f"g{i}" for i, name in enumerate(gradient_names(contract.returned))}

        body = [f"{self._listed('r')} = results", f"{self._listed('g')} = grads"]
        body += [*self._slices("r"), *self._slices("g")]
        found = {index: f"ms.ops.zeros_like(a{index})" for index in self._inputs}
        for number, rule in enumerate(backward.rules):
            closure[f"rule{number}"] = rule.function
            body.append(
                f"d{number} = rule{number}({', '.join(map(variables.__getitem__, rule.uses))})"
            )
            for place, name in enumerate(rule.targets):
                if name in needs:
                    index = contract.names.index(name)
                    found[index] = f"pick(d{number}, {place}, a{index})"
        for name in backward.unruled:
            index = contract.names.index(name)
            closure[f"refuse{index}"] = _refusal(contract, name)
            found[index] += f" + refuse{index}(script)[0].astype(a{index}.dtype)"
        unused = (f"ms.ops.zeros_like({name})" for name in self._leading)
        body.append(f"return {', '.join([*unused, *found.values()])}")
        return make_function("backward", f"{self._parameters()}, results, grads", body, closure)

    def _parameters(self) -> str:
        return ", ".join([*self._leading, _arguments(self._inputs)])

    def _listed(self, letter: str) -> str:
        return ", ".join(f"{letter}{index}" for index in range(len(self._results)))

    def _slices(self, letter: str) -> list[str]:
        contract = self._contract
        bounded = enumerate(map(contract.outputs.index, contract.bounded), len(contract.outputs))
        return [f"{letter}{i} = {letter}{i}[: int(r{length})]" for length, i in bounded]


def _arguments(indices: Sequence[int]) -> str:
    return ", ".join(f"a{index}" for index in indices)


def _pick(result: Any, place: int, argument: Any) -> Any:
    """One gradient of those that a rule returned. MindSpore compiles this."""
    gradient = result[place] if isinstance(result, (tuple, list)) else result
    if gradient is None:
        return ms.ops.zeros_like(argument)
    return gradient


@functools.cache
def _refusal(contract: Contract, name: str) -> Any:
    """An operator that raises when it runs, which it does only if this gradient is used."""

    def refuse(script: Any) -> None:
        raise gradients.missing_rule(contract, name)

    return ms.ops.Custom(refuse, (1,), ms.float32, "pyfunc")
