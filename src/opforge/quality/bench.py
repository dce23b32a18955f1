"""Times an operator beside eager PyTorch, torch.compile, its peers and a copy of its bytes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opforge.contract import DType
from opforge.frameworks.torch import compat
from opforge.frameworks.torch.calls import describe_call
from opforge.quality.cases import Case, make_cases, read_samples
from opforge.quality.lists import tensors_in
from opforge.quality.subject import Subject, differentiable, preferring, with_gradients
from opforge.quality.timing import Candidate, measure
from opforge.runtime import scope
from opforge.runtime.implementations import Implementation

COPY = "copy"


@dataclass(frozen=True)
class Row:
    op: str
    case: str
    direction: str
    candidate: str
    ours: bool
    median_us: float
    spread: float
    wall_us: float
    gigabytes_per_s: float


@dataclass(frozen=True)
class _Contender:
    function: Callable[..., Any]
    implementation: Implementation | None = None

    def context(self) -> contextlib.AbstractContextManager[None]:
        return preferring(self.implementation) if self.implementation else contextlib.nullcontext()


def bench(
    subject: Subject, dtypes: Sequence[DType], note: Callable[[str], None], rounds: int
) -> Iterator[list[Row]]:
    """The rows of each case and direction. `note` is told of whatever is left out, and why."""
    contract, device = subject.contract, subject.device
    if contract.benchmark_cases:
        samples = read_samples(contract, contract.benchmark_cases, device.type)
    else:
        samples = read_samples(contract, contract.sample_cases)
    for dtype in [dtype for dtype in dtypes if dtype in contract.dtypes] or contract.dtypes[:1]:
        for case in make_cases(contract, samples, dtype, device):
            contenders = _contenders(subject)
            outputs = describe_call(contract, case.args)[0].outputs[: len(contract.returned)]
            inexact = any(
                each.dtype.is_floating or "complex" in each.dtype.name for each in outputs if each
            )
            for direction in ("forward", "backward")[: 1 + bool(case.differentiable and inexact)]:
                with compat.keeping_saved_buffers():
                    rows = _rows(subject, case, direction, contenders, note, rounds)
                if rows:
                    yield rows


def _contenders(subject: Subject) -> dict[str, _Contender]:
    contenders = {
        each.id: _Contender(subject.function, each)
        for each in subject.implementations()
        if each.kind != "reference"
    }
    if reference := subject.operator.reference():
        torch.compiler.reset()
        contenders["eager"] = _Contender(reference)
        contenders["torch.compile"] = _Contender(torch.compile(reference, dynamic=False))
    if peers := subject.operator.folder.module("peers.py"):
        for name, function in inspect.getmembers(peers, inspect.isfunction):
            if function.__module__ == peers.__name__ and not name.startswith("_"):
                contenders[name] = _Contender(function)
    return contenders


def _rows(
    subject: Subject,
    case: Case,
    direction: str,
    contenders: dict[str, _Contender],
    note: Callable[[str], None],
    rounds: int,
) -> list[Row]:
    op, candidates, moved = subject.operator.name, {}, []
    prepare = _forward if direction == "forward" else _backward
    for name, contender in contenders.items():
        try:
            with contender.context(), scope.trace() as calls:
                _forward(subject, case, contender.function)
            if contender.implementation and calls[-1].impl != name:
                note(f"{op}: {name} declines {case.label}")
                continue
            with contender.context():
                run, tensors = prepare(subject, case, contender.function)
        except Exception as error:
            if contender.implementation:
                raise
            reason = next(iter(str(error).splitlines()), type(error).__name__)
            note(f"{op}: {name} is left out: {reason}")
            continue
        candidates[name] = Candidate(run, contender.context)
        moved.append(sum(tensor.nbytes for tensor in tensors))
    if not candidates:
        return []

    # A copy reads and writes each byte, so half as many move the same amount.
    source = torch.randint(256, (min(moved) // 2,), dtype=torch.uint8, device=subject.device)
    source = source[: len(source) // 4 * 4].view(torch.int32)
    candidates[COPY] = Candidate(functools.partial(torch.empty_like(source).copy_, source))
    return [
        Row(
            op=op,
            case=case.label,
            direction=direction,
            candidate=name,
            ours=name != COPY and contenders[name].implementation is not None,
            **vars(timing),
            gigabytes_per_s=min(moved) / timing.median_us / 1e3,
        )
        for name, timing in measure(candidates, subject.device, rounds).items()
    ]


def _forward(
    subject: Subject, case: Case, function: Callable[..., Any]
) -> tuple[Callable[[], object], list[torch.Tensor]]:
    """The call to time, and the tensors that it must read and write."""
    run = subject.contract.invoke(functools.partial(functools.partial, function), case.args)
    overwritten = [case.args[index] for index in subject.contract.overwritten]
    return run, tensors_in([*case.args, *overwritten, *subject.contract.as_outputs(run())])


def _backward(
    subject: Subject, case: Case, function: Callable[..., Any]
) -> tuple[Callable[[], object], list[torch.Tensor]]:
    args = with_gradients(case.args, case.differentiable)
    inputs, saved = tensors_in(args[index] for index in case.differentiable), []

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        subject.positional(function)(*args)
    outputs = differentiable(subject.contract, subject.positional(function)(*args))
    upstream = [
        torch.randn(output.shape, device=output.device).to(output.dtype) for output in outputs
    ]
    run = functools.partial(torch.autograd.grad, outputs, inputs, upstream, retain_graph=True)
    gradients = {gradient.data_ptr(): gradient for gradient in run()}  # One may serve two inputs.
    return run, [*upstream, *saved, *gradients.values()]
