"""Runs an implementation on one case, in guarded memory, and says what it did wrong."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.runners import as_callable, as_tuple, make_runner
from opforge.quality.cases import Case
from opforge.quality.compare import Named
from opforge.quality.memory import LAYOUTS, POISONS, Guarded, as_bytes, same_bytes
from opforge.quality.oracle import Oracle
from opforge.quality.subject import Subject, preferring
from opforge.runtime.implementations import Implementation


class Declined(Exception):
    pass


class Wrong(Exception):
    pass


class Trial:
    def __init__(self, subject: Subject, case: Case, layouts: Sequence[str]) -> None:
        args = tuple(_moved(arg, subject.device) for arg in case.args)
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
            if first[name].shape == second[name].shape:
                untouched = (as_bytes(first[name]) == POISONS[0]) & (
                    as_bytes(second[name]) == POISONS[1]
                )
                if count := int(untouched.all(-1).sum()):
                    raise Wrong(
                        f"left {count} of {first[name].numel()} elements of {name} unwritten"
                    )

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
            results = self.oracle.results(as_tuple(as_callable(runner)(*args)), args)
        for index in set(contract.tensors) - set(contract.overwritten):
            before = self.case.args[index]
            if before is not None and not same_bytes(args[index], before):
                raise Wrong(f"changed {contract.names[index]}, which is not declared Overwritten")
        if trespass := memory.trespass():
            raise Wrong(trespass)
        return results

    def _placed(self, memory: Guarded, layout: str) -> list[Any]:
        arrange = LAYOUTS.get(layout, LAYOUTS["contiguous"])

        def place(name: str, values: torch.Tensor) -> torch.Tensor:
            if _is_broadcast(values):
                return memory.place(name, values[:1], arrange).expand_as(values)
            return memory.place(name, values, arrange)

        pairs = zip(self.subject.contract.names, self.case.args, strict=True)
        return [place(name, arg) if torch.is_tensor(arg) else arg for name, arg in pairs]


def _is_broadcast(values: torch.Tensor) -> bool:
    return values.numel() > 0 and values.stride()[:1] == (0,)


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value[:1].to(device).expand_as(value) if _is_broadcast(value) else value.to(device)
