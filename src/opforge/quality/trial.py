"""Runs an implementation on one case, in guarded memory, and says what it did wrong."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from opforge.contract import Contract
from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.runners import make_runner
from opforge.quality.cases import Case
from opforge.quality.lists import Named, items, itemwise, named_tensors
from opforge.quality.memory import (
    LAYOUTS,
    POISONS,
    Guarded,
    Layout,
    as_bytes,
    channels_last,
    same_bytes,
)
from opforge.quality.oracle import Oracle
from opforge.quality.subject import Subject, preferring
from opforge.runtime.implementations import Implementation
from opforge.runtime.site import as_callable


class Declined(Exception):
    pass


class Wrong(Exception):
    pass


def layouts_for(contract: Contract) -> tuple[str, ...]:
    """Kernels that follow a memory format, or walk lists side by side, meet two more."""
    more = ("channels last", "mixed") if contract.permuted or contract.lists else ()
    return (*LAYOUTS, *more)


class Trial:
    def __init__(self, subject: Subject, case: Case, layouts: Sequence[str]) -> None:
        args = tuple(itemwise(lambda item: _moved(item, subject.device), arg) for arg in case.args)
        self.subject = subject
        self.case = dataclasses.replace(case, args=args)
        self.layouts = layouts
        self.oracle = Oracle(subject.contract, subject.operator.reference(), self.case)

    def check_forward(self, implementation: Implementation, layout: str) -> Named:
        """Gives the results, if they are right."""
        # A variant is about values. Its sample has shown with both poisons what is left unwritten.
        poisons = POISONS[:1] if self.case.variant else POISONS
        results = [self._guarded_call(implementation, layout, poison) for poison in poisons]
        if len(results) == len(POISONS):
            self._check_written(*results)
        for got in results:
            if problem := self.oracle.wrong_output(got):
                raise Wrong(problem)
        return results[0]

    def check_backward(self, implementation: Implementation, layout: str) -> None:
        subject = self.subject
        args = self._placed(Guarded(subject.device, POISONS[0]), layout)
        with preferring(implementation):
            got = self.oracle.differentiate(subject.positional(subject.function), args)
        if problem := self.oracle.wrong_gradient(got):
            raise Wrong(problem)

    def _check_written(self, first: Named, second: Named) -> None:
        for name in self.subject.contract.outputs:
            if name in first and first[name].shape == second[name].shape:
                one, other = as_bytes(first[name]), as_bytes(second[name])
                untouched = ((one == POISONS[0]) & (other == POISONS[1])).all(-1)
                if count := int(untouched.sum()):
                    raise Wrong(f"left {count} of {len(untouched)} elements of {name} unwritten")

    def _guarded_call(self, implementation: Implementation, layout: str, poison: int) -> Named:
        contract, memory = self.subject.contract, Guarded(self.subject.device, poison)
        args = self._placed(memory, layout)
        call, place = describe_call(contract, args)
        with place.made_current():
            prepared = implementation.prepare(call)
            if isinstance(prepared, str):
                raise Declined(prepared)
            allocator = memory.allocator(contract.outputs + contract.sizes)
            runner = make_runner(contract, implementation.id, prepared, call, place, allocator)
            results = self.oracle.results(contract.as_outputs(as_callable(runner)(*args)), args)
        before = named_tensors(contract, self.case.args, contract.read)
        for name, after in named_tensors(contract, args, contract.read).items():
            if not same_bytes(after, before[name]):
                raise Wrong(f"changed {name}, which is not declared Overwritten")
        if stray := memory.out_of_bounds_write():
            raise Wrong(stray)
        return results

    def _placed(self, memory: Guarded, layout: str) -> list[Any]:
        contract, args = self.subject.contract, self.case.args

        def place(name: str, values: torch.Tensor, arrange: Layout) -> torch.Tensor:
            if _is_broadcast(values):
                return memory.place(name, values[:1], arrange).expand_as(values)
            return memory.place(name, values, arrange)

        placed = (
            place(name, values, _arrangement(layout, number + item))
            for number, index in enumerate(contract.holders)
            for item, (name, values) in enumerate(items(contract.names[index], args[index]).items())
        )
        return contract.map_tensors(lambda _: next(placed), args)


def _arrangement(layout: str, turn: int) -> Layout:
    """In the mixed layout, neighbours differ: among the arguments, and along a list."""
    if layout == "channels last" or (layout == "mixed" and turn % 2 == 0):
        return channels_last
    return LAYOUTS.get(layout, LAYOUTS["contiguous"])


def _is_broadcast(values: torch.Tensor) -> bool:
    return values.numel() > 0 and values.stride()[:1] == (0,)


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value[:1].to(device).expand_as(value) if _is_broadcast(value) else value.to(device)
