"""What a graph is to a GPU, for a CPU: a step as a list of planned launches with fixed outputs.

An operator call checks, looks up and allocates. With the weights streaming through the processor's
caches, that is a sixth of a small model's token.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opforge import ops
from opforge.frameworks.torch.calls import describe_call, plain_arguments
from opforge.frameworks.torch.devices import Place
from opforge.frameworks.torch.runners import make_runner
from opforge.models.generation.step import Step
from opforge.runtime import scope, selection
from opforge.runtime.adapter import NativePlan, Thunk, View

Launch = Callable[..., Any]


class Recording:
    """Runs a step and notes its launches; then repeats them. It holds the step's tensors."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._recorder: _Recorder | None = None

    def __call__(self) -> torch.Tensor:
        if (recorder := self._recorder) is None:
            recorder = self._recorder = _Recorder()
            self._output = self._step.run(recorder, recorder.note)
            recorder.open.clear()
        elif recorder.is_whole:
            for launch, args in recorder.launches:
                launch(*args)
            for trace in scope.current.get().traces:
                trace.extend(recorder.calls)
        else:
            return self._step.run(ops)
        return self._output


class _Recorder:
    """Stands for `ops`."""

    def __init__(self) -> None:
        self.launches: list[tuple[Launch, tuple[Any, ...]]] = []
        self.calls: list[scope.Record] = []
        self.is_whole = True
        """False once a call has needed more than a launch of native code."""
        self.open = [True]
        """Empty when the step has ended. Plans hold this, and so no cycle through the recorder."""
        self._plans: dict[Any, tuple[Launch, scope.Record] | None] = {}

    def __getattr__(self, name: str) -> Launch:
        return functools.partial(self._call, getattr(ops, name))

    def note(self, function: Launch, *args: Any) -> Any:
        self.launches.append((function, args))
        return function(*args)

    def _call(self, operator: Any, *given: Any) -> Any:
        binding = operator._opforge_binding
        contract, defaults = binding.contract, operator.__defaults__
        missing = len(contract.names) - len(given)
        args = plain_arguments(contract, (*given, *defaults[len(defaults) - missing :]))
        kind = operator, *map(_layout, args)
        if kind not in self._plans:
            self._plans[kind] = self._plan(binding, args)
        if (planned := self._plans[kind]) is None:
            self.is_whole = False
            return operator(*args)
        launch, record = planned
        output = self.note(launch, *args)
        self.calls.append(record)
        scope.current.get().record(record)
        return output

    def _plan(self, binding: Any, args: list[Any]) -> tuple[Launch, scope.Record] | None:
        operator, contract = binding.operator, binding.contract
        call, place = describe_call(contract, args)
        chosen, prepared = selection.select(operator, call, scope.current.get().policy)
        if not isinstance(prepared, NativePlan) or prepared.copies:
            return None
        allocator = functools.partial(_repeating, self.open, place)
        make_runner(contract, chosen.id, prepared, call, place, allocator)  # It binds the plan.
        return prepared.plan.launch, scope.Record(operator.name, operator.package, chosen.id)


def _repeating(is_open: list[bool], place: Place, view: View) -> Thunk:
    """Gives new tensors during the recording, and then the same ones in the same order."""
    allocate, arguments = place.allocator(view)

    def fresh() -> Iterator[torch.Tensor]:
        while is_open:
            yield allocate(*arguments)

    return next, (itertools.cycle(fresh()),)


def _layout(value: Any) -> Any:
    """All that a plan may depend on."""
    if not isinstance(value, torch.Tensor):
        return value
    address = value.data_ptr() | 256
    return value.shape, value.stride(), value.dtype, address & -address
