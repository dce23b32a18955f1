"""What a graph is to a GPU, for a CPU: a step as a list of planned launches with fixed outputs.

An operator call checks, looks up and allocates. With the weights streaming through the processor's
caches, that is a sixth of a small model's token.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opforge import ops
from opforge.models.generation.step import Step
from opforge.runtime import _caller, scope


class Recording:
    """Runs a step and notes its launches; then repeats them. It holds the step's tensors."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._recorder: _Recorder | None = None

    def __call__(self) -> torch.Tensor:
        if self._recorder is None:
            recorder = _Recorder()
            self._output = self._step.run(recorder, recorder.note)
            self._recorder = recorder
        elif (calls := self._recorder.tape.replay()) is None:
            return self._step.run(ops)
        else:
            for trace in scope.current.get().traces:
                trace.extend(calls)
        return self._output


class _Recorder:
    """Stands for `ops`."""

    def __init__(self) -> None:
        self.tape = _caller.tape()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(ops, name))

    def note(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.tape.note(function, args)

    def _call(self, operator: Any, *given: Any) -> Any:
        binding, defaults = operator._opforge_binding, operator.__defaults__
        missing = len(binding.contract.names) - len(given)
        return self.tape.run(binding.compiled, *given, *defaults[len(defaults) - missing :])
