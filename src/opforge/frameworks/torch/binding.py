"""One operator as a PyTorch user calls it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opforge.contract import Contract
from opforge.contract.signature import SEED_SHAPE, Kind, unused_prefix
from opforge.errors import Error
from opforge.frameworks.torch import compat, host, transforms
from opforge.frameworks.torch.autograd import Gradients
from opforge.frameworks.torch.calls import (
    describe_call,
    plain_arguments,
    private_layouts,
    require_memory,
)
from opforge.frameworks.torch.devices import place_of, torch_value
from opforge.frameworks.torch.random import draw_seed
from opforge.frameworks.torch.registered import Registered
from opforge.frameworks.torch.runners import make_runner
from opforge.runtime import scope, selection
from opforge.runtime.registry import Operator
from opforge.runtime.site import Chosen, Site

_CONVERTERS = {Kind.INT: "number", Kind.FLOAT: "number", Kind.BOOL: "number", Kind.DTYPE: "dtype"}


class Binding(Site):
    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        super().__init__(operator, host.attach())
        self._gradients = Gradients(operator, ops)
        site = self.compiled
        differentiable = self._gradients.recorder(site.run)
        self._op = Registered.of(self, self._gradients).call
        call = host.gate(site, host.OBSERVERS, self._observed, differentiable)
        self._past_autocast = host.gate(site, host.BESIDES_AUTOCAST, self._dispatch, differentiable)
        self._is_uncast = transforms.uncast_test(self.contract)
        self.direct = _thin_function(self.contract, ops.__name__, self._op, call)
        """Takes the contract's own parameters."""
        front = operator.folder.module("front.py")
        self._front: Any = getattr(front, operator.name, None)
        if front and not callable(self._front):
            raise Error(f"{front.__file__} does not define {operator.name}(op, ...)")
        self.function = _with_front(self._front, self.direct) if self._front else self.direct
        self.function._opforge_binding = self

    def which(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._front:
            return self._front(self._explain, *args, **kwargs)
        return self._explain(*args, **kwargs)

    def _explain(self, /, *args: Any, **kwargs: Any) -> selection.Choice:
        values = self.contract.bind(*args, **kwargs)
        unseeded = [index for index in self.contract.drawn if values[index] is None]
        for index in unseeded:  # Asking must not move the generator.
            values[index] = torch.zeros(SEED_SHAPE, dtype=torch.int64)
        values = plain_arguments(self.contract, values)
        device = self.contract.leading_tensor(values).device
        values = self.contract.map_tensors(lambda seed: seed.to(device), values, unseeded)
        kind = device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            values = transforms.autocast(self.contract, values)
        values = self.contract.map_tensors(torch.resolve_neg, values)
        call, place = describe_call(self.contract, values)
        with place.made_current():
            return selection.explain(self.operator, call, scope.current.get().policy)

    def choose(self, *args: Any) -> Chosen:
        call, place = describe_call(self.contract, args)
        with place.made_current():
            _, prepared, record = self.select(call)
        if place.access.private_format:
            self.compiled.watch(self.rest_of_key)
        runner = make_runner(self.contract, record.impl, prepared, call, place)
        return Chosen(runner, record, place.access.current_index, place.device.number)

    def rest_of_key(self, *args: Any) -> bytes:
        place = place_of(self.contract.leading_tensor(args).device)
        private = private_layouts(self.contract, args, place) or ""
        return super().rest_of_key(*args) + private.encode()

    def irregular(self, *args: Any) -> Any:
        values = plain_arguments(self.contract, args)
        place = place_of(self.contract.leading_tensor(values).device)
        if not place.is_current():
            with place.made_current():
                return self.compiled.run(*values)
        require_memory(self.contract, values)
        return self.run_uncached(*values)

    def _observed(self, *args: Any) -> Any:
        if compat.autocast_active() and self._is_uncast(args):
            with compat.without_autocast(args[self.contract.leading]):
                return self._past_autocast(*args)
        return self._dispatch(*args)

    def _dispatch(self, *args: Any) -> Any:
        values = plain_arguments(self.contract, args)
        if compat.is_tracing() and host.exporting_onnx():  # This tracer sees a call before we do.
            return self._gradients.through_reference(values, "ONNX form")
        return self._op(*values)


def _number(value: Any) -> Any:
    """Dynamo would pass one of NumPy's numbers as a tensor."""
    if value is None or type(value) in (int, float, bool, str):
        return value
    return (
        value if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else value.item()
    )


def _with_front(front: Callable[..., Any], direct: Any) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        return front(direct, *args, **kwargs)

    functools.update_wrapper(function, direct)
    function.__wrapped__ = functools.partial(front, direct)  # type: ignore[attr-defined]
    return function


def _thin_function(contract: Contract, module: str, registered: Any, call: Any) -> Any:
    """Dynamo cannot trace the compiled caller, and a *args wrapper would double a call's cost."""
    own, count = unused_prefix((contract.name, *contract.names)), len(contract.returned)
    pick = "" if count == len(contract.outputs) else "[0]" if count == 1 else f"[:{count}]"
    seeds = [contract.names[index] for index in contract.drawn]
    converted = ", ".join(
        f"{own}{_CONVERTERS[p.kind]}({p.name})" if p.kind in _CONVERTERS else p.name
        for p in contract.parameters
    )
    body = [
        *(f"if {s} is None: {s} = {own}draw({contract.names[contract.leading]})" for s in seeds),
        f"if {own}compiling(): return {own}registered({converted}){pick}",
        f"return {own}call({', '.join(contract.names)}){pick}",
    ]
    closure = {"compiling": torch.compiler.is_dynamo_compiling, "draw": draw_seed, "call": call}
    closure |= {"number": _number, "dtype": torch_value, "registered": registered}
    function = contract.define(body, {own + name: each for name, each in closure.items()})
    function.__defaults__ = tuple(map(torch_value, function.__defaults__))
    function.__kwdefaults__ = {n: torch_value(v) for n, v in function.__kwdefaults__.items()}
    function.__module__ = module
    return function
