"""Lays a call out for a framework that launches later and without Python, as core/buffers.h reads.

The framework's buffers are its inputs, then its results. The inputs are the tensors of some
arguments, each of a list in turn, and perhaps launch-only values. The results are the outputs that
are present, the lengths of the bounded ones, and the new contents of each overwritten tensor: a
graph may share or reuse an input's memory, so the kernel writes there only if the two are one.
"""

import itertools
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.contract import Contract, DType, Tensor
from opforge.contract.dtypes import int64
from opforge.contract.signature import Kind
from opforge.runtime.kernel import LAUNCH_ONLY, Kernel

_FORMAT = 2
_NO_DTYPE = DType("", 0, 0)


def results(contract: Contract, values: Sequence[Any], outputs: Sequence[Any]) -> list[Tensor]:
    lengths = [Tensor((1,), int64) for _ in contract.bounded]
    written = (tensor for _, tensor in contract.each_tensor(values, contract.overwritten))
    return [*filter(None, outputs), *lengths, *written]


def write_script(
    contract: Contract,
    values: Sequence[Any],
    outputs: Sequence[Any],
    kernels: Mapping[str, Kernel],
    inputs: Sequence[int],
    threads: int,
    first_slot: int = 0,
) -> bytes:
    """It depends on no size, so one serves a graph whose shapes change.

    inputs: the arguments that are buffers, in order. The script holds the others.
    first_slot: how many buffers of the framework's own come before those.
    """
    slots = itertools.count(first_slot)

    def take(index: int) -> list[int]:
        return [next(slots) for _ in (values[index] if index in contract.lists else [None])]

    given = {index: take(index) for index in inputs}
    made = [-1 if output is None else next(slots) for output in outputs]
    lengths = {name: next(slots) for name in contract.bounded}
    written = {index: take(index) for index in contract.overwritten if values[index] is not None}

    entries = []
    for index, (parameter, value) in enumerate(zip(contract.parameters, values, strict=True)):
        if value is None:
            entries.append(_entry(0))
        elif parameter.holds_tensors:
            entries.append(_tensors(parameter.kind, value, given[index], written.get(index)))
        elif index in given:
            entries.append(_entry(parameter.kind, given[index][0]))
        else:
            kind = parameter.kind | LAUNCH_ONLY * parameter.launch_only
            entries.append(_entry(kind, payload=_encode(parameter.kind, value)))
    for slot, output in zip(made, outputs, strict=True):
        entries.append(_entry(0) if output is None else _written(slot, output.dtype))
    for name, slot in lengths.items():
        entries.append(_written(slot, int64, bounded=made[contract.outputs.index(name)]))

    libraries = [
        _sized(impl.encode()) + _sized(os.fsencode(kernel.path)) + _numbers(kernel.taken)
        for impl, kernel in kernels.items()
    ]
    head = _numbers(_FORMAT, threads, len(values)) + _sized(contract.name.encode())
    return b"".join([head, _numbers(len(libraries)), *libraries, _numbers(len(entries)), *entries])


def _tensors(kind: Kind, value: Any, given: list[int], written: list[int] | None) -> bytes:
    items = b"".join(
        _written(written[place], tensor.dtype, origin=given[place])
        if written
        else _entry(Kind.TENSOR, given[place], dtype=tensor.dtype)
        for place, tensor in enumerate([value] if kind is Kind.TENSOR else value)
    )
    if kind is Kind.TENSOR:
        return items
    return _entry(kind, written=written is not None, payload=_numbers(len(value))) + items


def _entry(
    kind: int,
    slot: int = -1,
    origin: int = -1,
    bounded: int = -1,
    written: bool = False,
    dtype: DType = _NO_DTYPE,
    payload: bytes = b"",
) -> bytes:
    return _numbers(kind, slot, origin, bounded, written, dtype.code, dtype.bits) + _sized(payload)


def _written(slot: int, dtype: DType, origin: int = -1, bounded: int = -1) -> bytes:
    return _entry(Kind.TENSOR, slot, origin, bounded, written=True, dtype=dtype)


def _encode(kind: Kind, value: Any) -> bytes:
    if kind is Kind.STRING:
        return str(value).encode()
    if kind is Kind.DTYPE:
        return struct.pack("=BBH", value.code, value.bits, 1)
    items = value if kind in (Kind.INTS, Kind.FLOATS) else [value]
    return struct.pack(f"={len(items)}{'d' if kind in (Kind.FLOAT, Kind.FLOATS) else 'q'}", *items)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _sized(data: bytes) -> bytes:
    return _numbers(len(data)) + data
