"""Runs every implementation against the reference, on every sample, dtype and layout."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from opforge.contract.accuracy import Check
from opforge.contract.dtypes import complex128, float64
from opforge.errors import Error
from opforge.frameworks.torch.devices import place_of
from opforge.project.kernels import REFERENCE
from opforge.quality.cases import CPU, has_float64, make_cases, read_samples
from opforge.quality.results import CONTRACT, DeviceLost, Result, Step, Watcher
from opforge.quality.subject import Subject
from opforge.quality.trial import Declined, Trial, Wrong, layouts_for
from opforge.quality.variants import Variants, broadcast
from opforge.runtime import scope
from opforge.runtime.implementations import Implementation, Native

_BACKWARD_LAYOUTS = ("contiguous", "rows permuted", "channels last")


def verify(
    subject: Subject, watch: Watcher = lambda step: None, crashed: Sequence[Result] = ()
) -> list[Result]:
    """One result for each implementation that is meant for the device. Each stops at a failure.

    It runs in this process. `watch` is told of each step before it is taken, and `crashed` holds
    the results of implementations that ended an earlier process, which are not run again.
    """
    name, known = subject.operator.name, {result.impl: result for result in crashed}
    if CONTRACT in known:
        return list(crashed)
    own = Result(name, CONTRACT)
    try:
        watch(Step(own, "loading its files"))
        results = {
            each: known.get(each.id) or _start(subject, each) for each in subject.implementations()
        }
        for trial in _trials(subject):
            # A variant is one that the reference takes, so the reference cannot fail it.
            running = [
                (each, result)
                for each, result in results.items()
                if result.ok and not result.skipped
                if not (trial.case.variant and each.id == REFERENCE)
            ]
            if running and _prepare(trial, own, watch):
                for implementation, result in running:
                    _run(trial, implementation, result, watch)
            if results and not any(result.ok for result in results.values()):
                break
            watch(Step(own, "making its samples"))
    except Error as error:
        return [Result(name, CONTRACT, ok=False, detail=str(error))]
    for result in results.values():
        if result.ok and not result.skipped and not result.calls:
            result.fail(f"declined every sample: {'; '.join(result.declined)}")
    nothing = Result(name, "none", detail=f"has nothing for {subject.device.type}", skipped=True)
    return list(results.values()) or [nothing]


def expect(subject: Subject, impl: str, watch: Watcher) -> Result:
    """Make the first sample's call as a user would, and see whether `impl` is what ran."""
    result = Result(subject.operator.name, impl, calls=1, detail="ran under the current policy")
    try:
        watch(Step(result, "making its samples"))
        case = next(_trials(subject)).case
    except Error as error:
        result.fail(str(error))
        return result
    with _blaming(result, f"{case.label}, under the current policy", subject.device, watch):
        with scope.trace() as calls:
            subject.positional(subject.function)(*case.args)
        ran = calls[-1].impl
        if impl not in (ran, ran.partition(".")[0]):
            result.fail(f"was expected, but {ran} ran")
    return result


def _start(subject: Subject, implementation: Implementation) -> Result:
    result, contract = Result(subject.operator.name, implementation.id), subject.contract
    if reason := _why_left_to_the_plain_kernel(subject, implementation):
        result.detail, result.skipped = reason, True
    elif reason := implementation.why_unavailable():
        required = subject.operator.folder.project.settings.require
        result.ok = not set(implementation.platform_names) & set(required)
        result.detail, result.skipped = reason, result.ok
    elif subject.operator.reference() is None:
        checked = any(isinstance(each, Check) for each in contract.accuracy.values())
        what = "memory and op.py's checks" if checked else "memory"
        result.detail = f"{what} only: there is no reference.py to compare values with"
    return result


def _why_left_to_the_plain_kernel(subject: Subject, implementation: Implementation) -> str | None:
    """A further kernel, such as cuda_hopper, need not be for this device."""
    if not isinstance(implementation, Native) or implementation not in subject.operator.own:
        return None
    if implementation.id != f"vendor.{implementation.platform.name}":
        with contextlib.suppress(Error):  # One that does not build fails at its first call.
            kernel = implementation.kernel(place_of(subject.device).device.arch)
            return kernel if isinstance(kernel, str) else None
    return None


def _trials(subject: Subject) -> Iterator[Trial]:
    """Values are made on the CPU, so that every device meets the same ones."""
    contract = subject.contract
    samples = read_samples(contract, contract.sample_cases)
    if not samples:
        raise Error(f"{contract.name} has no samples", fix=f"add @{contract.name}.samples to op.py")
    absent = () if has_float64(subject.device) else (float64, complex128)
    dtypes = [dtype for dtype in contract.dtypes if dtype not in absent]
    if not dtypes:
        raise Error(f"{contract.name} needs float64, and {subject.device} has none")
    for dtype in dtypes:
        cases = list(make_cases(contract, samples, dtype, CPU))
        for case in cases:
            yield Trial(subject, case, layouts_for(contract))
            if repeated := broadcast(contract, case):
                yield Trial(subject, repeated, ("broadcast",))
        variants = Variants(contract.sample_variants)
        for case in cases:
            for variant in variants.of(case):
                yield Trial(subject, variant, ("contiguous",))


def _prepare(trial: Trial, own: Result, watch: Watcher) -> bool:
    """Work out the reference's answers, and say whether the case is one to run."""
    where = f"{trial.case.label}, in the reference"
    watch(Step(own, where))
    try:
        return trial.oracle.prepare()
    except Exception as error:
        if not _is_usable(trial.subject.device):
            own.fail(f"{where}: {_describe(error)}")
            raise DeviceLost(own) from error
        # A variant is beyond the contract. A sample fails again for each kernel that takes it.
        return trial.case.variant is None


def _run(trial: Trial, implementation: Implementation, result: Result, watch: Watcher) -> None:
    device = trial.subject.device
    for layout in trial.layouts:
        where = f"{trial.case.label}, {layout}"
        try:
            with _blaming(result, where, device, watch):
                got = trial.check_forward(implementation, layout)
                if layout in _BACKWARD_LAYOUTS and trial.oracle.knows_gradients(got):
                    watch(Step(result, f"{where}, backward"))
                    trial.check_backward(implementation, layout)
            if result.ok and trial.case.variant:
                result.variants += 1
            elif result.ok:
                result.calls += 1
        except Declined as reason:
            if str(reason) not in result.declined:
                result.declined.append(str(reason))
        if not result.ok:
            return


@contextlib.contextmanager
def _blaming(result: Result, where: str, device: torch.device, watch: Watcher) -> Iterator[None]:
    """Whatever goes wrong inside is a finding about this result's implementation."""
    watch(Step(result, where))
    try:
        yield
        torch.get_device_module(device).synchronize(device)
    except Declined:
        raise
    except Exception as error:
        result.fail(f"{where}: {_describe(error)}")
        if not _is_usable(device):
            raise DeviceLost(result) from error


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Wrong | Error) else f"{type(error).__name__}: {error}"


def _is_usable(device: torch.device) -> bool:
    """A sticky error, such as CUDA's for an illegal address, fails every later call."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
