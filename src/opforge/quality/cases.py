"""Makes real arguments from a contract's samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opforge.contract import Contract, DType, Tensor
from opforge.contract.samples import Sample
from opforge.contract.signature import NO_DEFAULT, Kind, Parameter
from opforge.errors import Error, suggestion
from opforge.frameworks.torch.devices import TORCH_DTYPES, own_dtype


@dataclass(frozen=True)
class Case:
    label: str
    args: tuple[Any, ...]
    differentiable: tuple[int, ...]
    """The arguments whose gradients are checked or timed."""
    random: tuple[int, ...]
    """The arguments that stay valid whatever their values."""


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


def make_cases(
    contract: Contract, samples: Iterable[Mapping[str, Any]], dtype: DType, device: torch.device
) -> Iterator[Case]:
    """Each run gets the same values."""
    for seed, sample in enumerate(samples):
        named = {*sample, *sample.get("_gradients", ())}
        for key in named - {*contract.names, "_label", "_gradients"}:
            raise Error(
                f"a sample of {contract.name} gives {key!r}, which is no parameter",
                fix=suggestion(key, contract.names),
            )
        generator = torch.Generator(device).manual_seed(seed)
        args = tuple(
            _argument(contract, parameter, sample, dtype, generator)
            for parameter in contract.parameters
        )
        tensors = [index for index in contract.tensors if args[index] is not None]
        wanted = () if contract.overwritten else sample.get("_gradients", contract.names)
        leading = args[contract.leading]
        label = repr(Tensor(tuple(leading.shape), own_dtype(leading.dtype)))
        yield Case(
            label=f"{label} {sample.get('_label', '')}".strip(),
            args=args,
            differentiable=tuple(
                i for i in tensors if args[i].is_floating_point() and contract.names[i] in wanted
            ),
            random=tuple(
                i for i in tensors if sample[contract.names[i]].fill in ("normal", "uniform")
            ),
        )


def _argument(
    contract: Contract,
    parameter: Parameter,
    sample: Mapping[str, Any],
    dtype: DType,
    generator: torch.Generator,
) -> Any:
    value = sample.get(parameter.name, parameter.default)
    problem = f"a sample of {contract.name} has no valid {parameter.name}"
    if value is NO_DEFAULT:
        raise Error(problem, fix="give it a value, since it has no default")
    if parameter.kind is Kind.TENSOR and isinstance(value, Sample):
        chosen = value.dtype or (parameter.dtypes or (dtype,))[0]
        return _fill(value, TORCH_DTYPES[chosen], generator)
    try:
        return parameter.plain(value)
    except (TypeError, OverflowError):
        needs = "normal(...), uniform(...), integers(...) or constant(...)"
        tensor = parameter.kind is Kind.TENSOR
        raise Error(
            problem, needs=needs if tensor else parameter.type_name, found=repr(value)
        ) from None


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
