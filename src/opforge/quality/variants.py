"""Other values for a sample's random tensors, of kinds that random values seldom hold."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

from opforge.contract import Contract
from opforge.errors import Error
from opforge.quality.cases import Case, Source, is_arithmetic
from opforge.quality.lists import argument_of

TINY = 2.0**-12
"""Squares vanish beside a norm's eps, and some float16 values are subnormal."""
LARGE = 2.0**7
"""exp overflows in float32, and so do some squares in float16."""

_SIZEABLE = 16
"""Elements enough to show what a variant can show."""
_COSTLY = 1 << 16
"""A sample with a tensor of more elements is varied only if no earlier one could be."""


def broadcast(contract: Contract, case: Case) -> Case | None:
    """Each random argument as its first row repeated, with a stride of zero."""
    read_only = set(contract.names) - {contract.names[index] for index in contract.overwritten}
    changes = {
        number: values[:1].expand_as(values)
        for number, (name, sample, values) in enumerate(case.sources)
        if sample.fill in ("normal", "uniform") and values.shape[:1] > (1,)
        if argument_of(name) in read_only
    }
    return case.changed(changes) if changes else None


class Variants:
    """Makes the variants of an operator's cases in one dtype.

    In each case, all tensors turn negative or tiny together, and the first turns large or masked.
    Since a product of two can leave the range, each also turns tiny, large and masked alone, once.
    The tensors of a list count as one.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._covered: set[tuple[str, str]] = set()

    def of(self, case: Case) -> Iterator[Case]:
        costly = any(source.values.numel() > _COSTLY for source in case.sources)
        names = [argument_of(source.name) for source in case.sources]
        for kind in self._kinds:
            able = [i for i, source in enumerate(case.sources) if _may_become(kind, source)]
            new = [i for i in able if (kind, names[i]) not in self._covered]
            self._covered |= {
                (kind, names[i]) for i in able if case.sources[i].values.numel() >= _SIZEABLE
            }
            groups = [] if kind == "negative" else _by_list(case, new)
            if able and (new or not costly):
                groups.insert(0, able if kind in ("negative", "tiny") else _by_list(case, able)[0])
            for group in dict.fromkeys(map(tuple, groups)):
                if variant := _variant(case, kind, group):
                    yield variant


def _by_list(case: Case, numbers: Sequence[int]) -> list[list[int]]:
    """Sources in groups: those of one list together, and each other alone."""
    groups: dict[str | int, list[int]] = {}
    for number in numbers:
        name = case.sources[number].name
        in_list = argument_of(name) != name
        groups.setdefault(argument_of(name) if in_list else number, []).append(number)
    return list(groups.values())


def _may_become(kind: str, source: Source) -> bool:
    """normal(...) about zero stands for any number. uniform(...) promises its range."""
    if not (source.values.is_floating_point() and source.values.numel()):
        return False
    if kind != "negative" and not is_arithmetic(source.values):  # FP8 has no range to spare.
        return False
    if source.sample.fill == "normal":
        mean, std = source.sample.parameters
        return mean == 0 and std > 0 and (kind != "masked" or source.values.shape[-1:] > (1,))
    if source.sample.fill == "uniform":
        low, high = source.sample.parameters
        return bool(low < 0 < high if kind == "negative" else kind == "tiny" and low <= 0 <= high)
    return False


def _variant(case: Case, kind: str, numbers: Sequence[int]) -> Case | None:
    changes = {}
    for number in numbers:
        source = case.sources[number]
        changes[number] = _CHANGES[kind](source).to(source.values.dtype)
        if kind == "large" and not changes[number].isfinite().all():
            return None
    try:
        changed = case.changed(changes)
    except Error:  # What derives from these values cannot take them.
        return None
    names = " and ".join(dict.fromkeys(argument_of(case.sources[each].name) for each in numbers))
    return dataclasses.replace(changed, label=f"{case.label} with {names} {kind}", variant=kind)


def _negative(source: Source) -> torch.Tensor:
    values = -source.values.double().abs()
    uniform = source.sample.fill == "uniform"
    return values.clamp(min=source.sample.parameters[0]) if uniform else values


def _tiny(source: Source) -> torch.Tensor:
    return source.values.double() * min(_factor(source, TINY), 0.25)


def _large(source: Source) -> torch.Tensor:
    """Every third row lies far below zero, where a running maximum must not start from 0."""
    rows = _rows(source.values).double().clone()
    rows[2::3] = -rows[2::3].abs() - source.sample.parameters[1]
    return rows.view(source.values.shape) * max(_factor(source, LARGE), 4.0)


def _masked(source: Source) -> torch.Tensor:
    """-inf in a row's first three quarters, in its last half, or in every other column."""
    rows = _rows(source.values).clone()
    width = rows.shape[1]
    rows[0::3, : 3 * width // 4] = rows[1::3, width // 2 :] = rows[2::3, 1::2] = -math.inf
    return rows.view(source.values.shape)


def _rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _factor(source: Source, size: float) -> float:
    """The power of two that brings the values to about this size."""
    return 2.0 ** round(math.log2(size / (max(map(abs, source.sample.parameters)) or size)))


_CHANGES = {"negative": _negative, "tiny": _tiny, "large": _large, "masked": _masked}
