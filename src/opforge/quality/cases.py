"""Makes real arguments from a contract's samples."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opforge.contract import Contract, DType, Tensor
from opforge.contract.dtypes import float32, int64
from opforge.contract.samples import Sample, integers
from opforge.contract.signature import NO_DEFAULT, SEED_SHAPE, Kind, Parameter
from opforge.errors import Error, check_known
from opforge.frameworks.torch.devices import TORCH_DTYPES, own_dtype
from opforge.quality.lists import items, tensors_in

CPU = torch.device("cpu")

_Fill = Callable[[str, Sample, torch.dtype], torch.Tensor]
"""Gives the values of a sample that is not derived, for the argument of this name."""


class Source(NamedTuple):
    """A tensor that is filled, not derived: an argument, or what arguments are derived from."""

    name: str
    sample: Sample
    values: torch.Tensor


@dataclass(frozen=True)
class Case:
    label: str
    args: tuple[Any, ...]
    differentiable: tuple[int, ...]
    """The arguments whose gradients are checked or timed."""
    sources: tuple[Source, ...]
    assemble: Callable[[_Fill], tuple[Any, ...]]
    variant: str | None = None

    def changed(self, changes: Mapping[int, torch.Tensor]) -> "Case":
        """With other values for the sources of these numbers, and for what derives from them."""
        values = (changes.get(number, each.values) for number, each in enumerate(self.sources))
        return dataclasses.replace(self, args=self.assemble(lambda *_: next(values)))


def open_device(name: str | None) -> torch.device:
    """The named device; without a name, the accelerator if there is one."""
    if name is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator else "cpu"
    try:
        return torch.Generator(torch.empty(1, device=name.strip().lower()).device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Error(
            f"cannot use the device {name!r}",
            found=str(error).splitlines()[0],
            fix="opforge doctor shows the devices here",
        ) from None


def read_samples(
    contract: Contract, declared: Callable[..., Iterable[Mapping[str, Any]]] | None, *args: str
) -> list[Mapping[str, Any]]:
    try:
        return [dict(sample) for sample in declared(*args)] if declared else []
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
        raise Error(f"cannot make the samples of {contract.name}", found=found) from error


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Found by trying: some devices refuse it, and some take float32 for it with a warning."""
    needs_53_bits = torch.tensor([1 + 2**-40], dtype=torch.float64)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            there = needs_53_bits.to(device, torch.float64)
            return there.dtype == torch.float64 and (there - 1).item() == 2**-40
    except (RuntimeError, TypeError):
        return False


def make_cases(
    contract: Contract, samples: Iterable[Mapping[str, Any]], dtype: DType, device: torch.device
) -> Iterator[Case]:
    """Each run gets the same values."""
    for seed, sample in enumerate(samples):
        yield _make_case(contract, sample, dtype, torch.Generator(device).manual_seed(seed))


def _make_case(
    contract: Contract, sample: Mapping[str, Any], dtype: DType, generator: torch.Generator
) -> Case:
    named = {*sample, *sample.get("_gradients", ())} - {"_label", "_gradients"}
    problem = f"a sample of {contract.name} gives {{}}, which is no parameter"
    check_known(named, contract.names, problem)
    sources = []

    def fill(name: str, described: Sample, dtype: torch.dtype) -> torch.Tensor:
        sources.append(Source(name, described, _fill(described, dtype, generator)))
        return sources[-1].values

    assemble = functools.partial(_assemble, contract, sample, dtype, generator.device)
    args = assemble(fill)
    # Many operators that keep state are for inference alone, and a rule shows that one is not.
    trains = contract.rules or not contract.overwritten
    wanted = sample.get("_gradients", contract.names if trains else ())
    leading = contract.leading_tensor(args)
    label = repr(Tensor(tuple(leading.shape), own_dtype(leading.dtype)))
    if contract.leading in contract.lists:
        label += f" in a list of {len(args[contract.leading])}"
    for name, arg in zip(contract.names, args, strict=True):
        label += f" {name}={own_dtype(arg)}" if isinstance(arg, torch.dtype) else ""
    return Case(
        label=f"{label} {sample.get('_label', '')}".strip(),
        args=args,
        differentiable=tuple(
            index
            for index in contract.holders
            if contract.names[index] in wanted and index not in contract.overwritten
            if any(map(is_arithmetic, tensors_in([args[index]])))
        ),
        sources=tuple(sources),
        assemble=assemble,
    )


def is_arithmetic(value: Any) -> bool:
    """Whether it is a tensor of real numbers that PyTorch can compute with, as FP8 is not."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def _assemble(
    contract: Contract, sample: Mapping[str, Any], dtype: DType, device: torch.device, fill: _Fill
) -> tuple[Any, ...]:
    """Calls `fill` in the same order each time."""
    given = [_given(contract, parameter, sample) for parameter in contract.parameters]
    tensors = {
        name: (described, _dtype_of(contract, contract.parameters[index], dtype))
        for index in contract.holders
        for name, described in items(contract.names[index], given[index]).items()
    }
    made: dict[str | int, torch.Tensor] = {}

    def make(name: str, described: Sample, default: DType) -> torch.Tensor:
        chosen = TORCH_DTYPES[described.dtype or default]
        if described.fill != "derived":
            return fill(name, described, chosen)
        return _derive(contract, name, described, source).to(device, chosen).contiguous()

    def argument(name: str) -> torch.Tensor:
        if name not in made:
            made[name] = make(name, *tensors[name])
        return made[name]

    def source(name: str, described: Sample) -> torch.Tensor:
        for other, (its_sample, _) in tensors.items():
            if its_sample is described:
                return argument(other)
        if (key := id(described)) not in made:
            if described.fill == "derived" and described.dtype is None:
                made[key] = _derive(contract, name, described, source)
            else:
                default = int64 if described.fill == "integers" else float32
                made[key] = make(f"the source of {name}", described, default)
        return made[key]

    arguments = map(argument, tensors)
    return tuple(contract.map_tensors(lambda _: next(arguments), given))


def _dtype_of(contract: Contract, parameter: Parameter, tested: DType) -> DType:
    """A tensor follows the dtype under test if it can follow each of the operator's."""
    own = parameter.dtypes
    return tested if not own or set(own) >= set(contract.dtypes) else own[0]


def _derive(
    contract: Contract, name: str, sample: Sample, source: Callable[[str, Sample], torch.Tensor]
) -> torch.Tensor:
    function, *sources = sample.parameters
    tensors = [source(name, each).clone() for each in sources]
    problem = f"cannot derive {name} for a sample of {contract.name}"
    try:
        result = function(*tensors)
    except Exception as error:
        raise Error(problem, found=f"{type(error).__name__}: {error}") from error
    if not isinstance(result, torch.Tensor):
        raise Error(problem, needs="a function that returns a tensor", found=type(result).__name__)
    return result.detach()


def _given(contract: Contract, parameter: Parameter, sample: Mapping[str, Any]) -> Any:
    """A Sample for each tensor; for the rest, the value that a PyTorch call takes."""
    value = sample.get(parameter.name, parameter.default)
    if parameter.seed and (value is None or value is NO_DEFAULT):
        return integers(*SEED_SHAPE, low=-(2**63), high=2**63 - 1)
    problem = f"a sample of {contract.name} has no valid {parameter.name}"
    if value is NO_DEFAULT:
        raise Error(problem, fix="give it a value, since it has no default")
    if parameter.kind is Kind.TENSOR and isinstance(value, Sample):
        return value
    listed = parameter.kind is Kind.TENSORS and isinstance(value, list | tuple)
    if listed and all(isinstance(item, Sample) for item in value):
        return list(value)
    try:
        plain = parameter.plain(value)
    except (TypeError, OverflowError):
        fills = "normal(...), uniform(...), integers(...), constant(...) or derived(...)"
        needs = {Kind.TENSOR: fills, Kind.TENSORS: f"a list of {fills}"}
        raise Error(
            problem, needs=needs.get(parameter.kind, parameter.type_name), found=repr(value)
        ) from None
    return TORCH_DTYPES[plain] if isinstance(plain, DType) else plain


def _fill(sample: Sample, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    device = generator.device
    if sample.fill == "constant":
        return torch.tensor(sample.parameters[0], dtype=dtype, device=device)
    if sample.fill == "integers":
        low, high = sample.parameters
        return torch.randint(low, high, sample.shape, generator=generator, device=device).to(dtype)
    values = torch.empty(sample.shape, dtype=dtype if dtype.is_complex else None, device=device)
    fill = values.normal_ if sample.fill == "normal" else values.uniform_
    return fill(*sample.parameters, generator=generator).to(dtype)
