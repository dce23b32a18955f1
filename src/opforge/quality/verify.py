"""Runs every implementation against the reference, on every sample, dtype and layout."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opforge.errors import Error
from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.runners import as_callable, as_tuple, make_runner
from opforge.quality.cases import Case, make_cases, read_samples
from opforge.quality.compare import mismatch, widened
from opforge.quality.memory import LAYOUTS, POISONS, Guarded, Layout, as_bytes
from opforge.quality.subject import Outputs, Subject, preferring, upstream_gradient, with_gradients
from opforge.runtime import scope
from opforge.runtime.implementations import Implementation

Named = dict[str, torch.Tensor]


@dataclass
class Result:
    op: str
    impl: str
    ok: bool = True
    detail: str = ""
    """What went wrong, or what could not be checked."""
    calls: int = 0
    declined: list[str] = field(default_factory=list)
    skipped: bool = False

    def fail(self, detail: str) -> None:
        self.ok, self.detail = False, detail


class _Declined(Exception):
    pass


class _Wrong(Exception):
    pass


def verify(subject: Subject) -> list[Result]:
    """One result for each implementation that is meant for the device. Each stops at a failure."""
    name = subject.operator.name
    try:
        results = {each: _start(subject, each) for each in subject.implementations()}
        for trial in _trials(subject):
            for implementation, result in results.items():
                if result.ok and not result.skipped:
                    _run(trial, implementation, result)
    except Error as error:
        return [Result(name, "contract", ok=False, detail=str(error))]
    for result in results.values():
        if result.ok and not result.skipped and not result.calls:
            result.fail(f"declined every sample: {'; '.join(result.declined)}")
    nothing = Result(name, "none", detail=f"has nothing for {subject.device.type}", skipped=True)
    return list(results.values()) or [nothing]


def expect(subject: Subject, impl: str) -> Result:
    """Make the first sample's call as a user would, and see whether `impl` is what ran."""
    result = Result(subject.operator.name, impl, calls=1, detail="ran under the current policy")
    try:
        with scope.trace() as calls:
            subject.positional(subject.function)(*next(_trials(subject)).case.args)
        ran = calls[-1].impl
        if impl not in (ran, ran.partition(".")[0]):
            result.fail(f"was expected, but {ran} ran")
    except Error as error:
        result.fail(str(error))
    return result


def _start(subject: Subject, implementation: Implementation) -> Result:
    result = Result(subject.operator.name, implementation.id)
    if reason := implementation.why_unavailable():
        required = subject.operator.folder.project.settings.require
        result.ok = not set(implementation.platform_names) & set(required)
        result.detail, result.skipped = reason, result.ok
    elif subject.operator.reference() is None:
        result.detail = "memory only: there is no reference.py to compare values with"
    return result


def _trials(subject: Subject) -> Iterator["_Trial"]:
    contract = subject.contract
    samples = read_samples(contract, contract.sample_cases)
    if not samples:
        raise Error(f"{contract.name} has no samples", fix=f"add @{contract.name}.samples to op.py")
    for dtype in contract.dtypes:
        for case in make_cases(contract, samples, dtype, subject.device):
            yield _Trial(subject, case, tuple(LAYOUTS))
            spread = [
                index
                for index in case.random
                if index not in contract.overwritten and case.args[index].shape[:1] > (1,)
            ]
            if spread:
                args = [a[:1].expand_as(a) if i in spread else a for i, a in enumerate(case.args)]
                yield _Trial(subject, dataclasses.replace(case, args=tuple(args)), ("broadcast",))


def _run(trial: "_Trial", implementation: Implementation, result: Result) -> None:
    for layout in trial.layouts:
        try:
            trial.check_forward(implementation, layout)
            if layout in ("contiguous", "rows permuted"):
                trial.check_backward(implementation, layout)
            result.calls += 1
        except _Declined as reason:
            if str(reason) not in result.declined:
                result.declined.append(str(reason))
        except Exception as error:  # Whatever an implementation raises is a finding about it.
            kind = "" if isinstance(error, _Wrong | Error) else f"{type(error).__name__}: "
            return result.fail(f"{trial.case.label}, {layout}: {kind}{error}")
    return None


@dataclass
class _Trial:
    """One case, with the reference's answers worked out once for all implementations."""

    subject: Subject
    case: Case
    layouts: Sequence[str]

    def check_forward(self, implementation: Implementation, layout: str) -> None:
        first, second = (self._guarded_call(implementation, layout, poison) for poison in POISONS)
        for name in self.subject.contract.outputs:
            if first[name].shape == second[name].shape:
                untouched = (as_bytes(first[name]) == POISONS[0]) & (
                    as_bytes(second[name]) == POISONS[1]
                )
                if count := int(untouched.all(-1).sum()):
                    raise _Wrong(
                        f"left {count} of {first[name].numel()} elements of {name} unwritten"
                    )
        if self._answers is not None:
            self._compare(first, *self._answers)
            self._compare(second, *self._answers)

    def check_backward(self, implementation: Implementation, layout: str) -> None:
        if self._gradients is None:
            return
        args = self._placed(Guarded(self.subject.device, POISONS[0]), layout)
        with preferring(implementation):
            got = self._differentiate(self.subject.positional(self.subject.function), args)
        self._compare(got, *self._gradients)

    def _guarded_call(self, implementation: Implementation, layout: str, poison: int) -> Named:
        contract, memory = self.subject.contract, Guarded(self.subject.device, poison)
        args = self._placed(memory, layout)
        call, place = describe_call(contract, args)
        with place.made_current():
            prepared = implementation.prepare(call)
            if isinstance(prepared, str):
                raise _Declined(prepared)
            allocator = memory.allocator(contract.outputs + contract.sizes)
            runner = make_runner(contract, implementation.id, prepared, call, place, allocator)
            results = self._named(as_tuple(as_callable(runner)(*args)), args)
        for index in set(contract.tensors) - set(contract.overwritten):
            before = self.case.args[index]
            if before is not None and not torch.equal(as_bytes(args[index]), as_bytes(before)):
                raise _Wrong(f"changed {contract.names[index]}, which is not declared Overwritten")
        if trespass := memory.trespass():
            raise _Wrong(trespass)
        return results

    def _placed(self, memory: Guarded, layout: str) -> list[Any]:
        def place(name: str, values: torch.Tensor) -> torch.Tensor:
            arrange: Layout = LAYOUTS.get(layout, LAYOUTS["contiguous"])
            if values.numel() and values.stride()[:1] == (0,):
                return memory.place(name, values[:1], arrange).expand_as(values)
            return memory.place(name, values, arrange)

        pairs = zip(self.subject.contract.names, self.case.args, strict=True)
        return [place(name, arg) if torch.is_tensor(arg) else arg for name, arg in pairs]

    def _named(self, outputs: Sequence[torch.Tensor], args: Sequence[Any]) -> Named:
        """Copies of all that a call produces: its outputs and what it overwrites."""
        contract = self.subject.contract
        written = {contract.names[i]: args[i] for i in contract.overwritten if args[i] is not None}
        named = dict(zip(contract.outputs, outputs, strict=False)) | written
        return {name: tensor.clone() for name, tensor in named.items()}

    def _both_precisions(self) -> tuple[list[Any], list[Any]]:
        plain = [arg.clone() if torch.is_tensor(arg) else arg for arg in self.case.args]
        return plain, [widened(arg) for arg in self.case.args]

    @cached_property
    def _reference(self) -> Outputs | None:
        reference = self.subject.operator.reference()
        return self.subject.positional(reference) if reference else None

    @cached_property
    def _answers(self) -> list[Named] | None:
        if (reference := self._reference) is None:
            return None
        return [self._named(reference(*args), args) for args in self._both_precisions()]

    @cached_property
    def _gradients(self) -> list[Named] | None:
        if self._reference is None or not self.case.differentiable:
            return None
        return [self._differentiate(self._reference, args) for args in self._both_precisions()]

    def _differentiate(self, function: Outputs, args: Sequence[Any]) -> Named:
        indices, names = self.case.differentiable, self.subject.contract.names
        args = with_gradients(args, indices)
        inputs = [args[index] for index in indices]
        outputs = self.subject.differentiable(function(*args))
        dtype = self.case.args[indices[0]].dtype
        upstream = [upstream_gradient(output, dtype) for output in outputs]
        gradients: Sequence[torch.Tensor] = [torch.zeros_like(each) for each in inputs]
        if outputs:
            gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
        return {f"the gradient of {names[i]}": g for i, g in zip(indices, gradients, strict=True)}

    def _compare(self, got: Named, plain: Named, exact: Named) -> None:
        for name, tensor in got.items():
            if problem := mismatch(name, tensor, plain[name], exact[name], self._input_scale):
                raise _Wrong(problem)

    @cached_property
    def _input_scale(self) -> float:
        inputs = (self.case.args[index] for index in self.case.random)
        sizes = [float(widened(each).abs().max()) for each in inputs if each.numel()]
        return min([1.0, *filter(None, sizes)])
