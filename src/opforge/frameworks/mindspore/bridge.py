"""Lays a call out as one of MindSpore's custom operators, for runtime/native/aot_bridge.h.

Its inputs are a script, then each tensor and launch-only value that is present. Its results are the
contract's outputs, the lengths of the bounded ones, and a new copy of each overwritten tensor:
MindSpore may share or reuse an input's memory, so the kernel must not write there.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.common.dtype import TensorType

from opforge.contract import Contract, DType, Tensor, int64
from opforge.contract.signature import Kind
from opforge.errors import Error
from opforge.frameworks.mindspore.calls import MINDSPORE_DTYPES
from opforge.runtime import _caller
from opforge.runtime.implementations import Native
from opforge.runtime.kernel import Kernel

_SCRIPT_FORMAT = 2
_NO_DTYPE = DType("", 0, 0)


def input_indices(contract: Contract, values: Sequence[Any]) -> list[int]:
    """The arguments that are inputs. The script holds the others."""
    return [
        index
        for index, parameter in enumerate(contract.parameters)
        if values[index] is not None and (parameter.kind is Kind.TENSOR or parameter.launch_only)
    ]


def overwritten_indices(contract: Contract, values: Sequence[Any]) -> list[int]:
    return [index for index in contract.overwritten if values[index] is not None]


def results(contract: Contract, values: Sequence[Any], outputs: Sequence[Tensor]) -> list[Tensor]:
    lengths = [Tensor((1,), int64) for _ in contract.bounded]
    return [*outputs, *lengths, *(values[i] for i in overwritten_indices(contract, values))]


def make_script(
    contract: Contract,
    values: Sequence[Any],
    outputs: Sequence[Tensor],
    candidates: Sequence[Native],
) -> Any:
    """It depends on no size, so one serves a graph whose shapes change."""
    slots = {index: slot for slot, index in enumerate(input_indices(contract, values), start=1)}
    first_output = len(slots) + 1
    first_length = first_output + len(outputs)
    first_copy = first_length + len(contract.bounded)
    copies = {i: slot for slot, i in enumerate(overwritten_indices(contract, values), first_copy)}

    entries = []
    for index, (parameter, value) in enumerate(zip(contract.parameters, values, strict=True)):
        if value is None:
            entries.append(_entry(0))
        elif index in copies:
            entries.append(_written(copies[index], value.dtype, origin=slots[index]))
        elif parameter.kind is Kind.TENSOR:
            entries.append(_entry(Kind.TENSOR, slots[index], dtype=value.dtype))
        elif index in slots:
            entries.append(_entry(parameter.kind, slots[index]))
        else:
            entries.append(_entry(parameter.kind, payload=_encode(parameter.kind, value)))
    entries += [_written(slot, each.dtype) for slot, each in enumerate(outputs, first_output)]
    for slot, name in enumerate(contract.bounded, first_length):
        entries.append(_written(slot, int64, bounded=first_output + contract.outputs.index(name)))

    libraries = [_library(candidate) for candidate in candidates]
    head = _numbers(_SCRIPT_FORMAT, _thread_count(), len(values)) + _sized(contract.name.encode())
    parts = [head, _numbers(len(libraries)), *libraries, _numbers(len(entries)), *entries]
    return ms.Tensor(np.frombuffer(b"".join(parts), np.uint8))


def launch_only_input(kind: Kind, value: Any) -> Any:
    if kind is Kind.STRING:
        return ms.Tensor(np.frombuffer(value.encode() + b"\0", np.uint8))
    return ms.Tensor(np.array(value, np.float64 if kind is Kind.FLOAT else np.int64))


def custom_operator(
    identity: str, made: Sequence[Tensor], backward: Any = None, entry: str = "opforge_aot"
) -> Any:
    """MindSpore takes operators with equal attributes for one, so `identity` tells them apart."""
    if ":" in (bridge := str(_caller.__file__)):
        raise Error(
            "MindSpore cannot load a library whose path has a colon",
            found=bridge,
            fix="install opforge in another folder",
        )
    shapes = _one_or_all([tuple(tensor.shape) for tensor in made])
    # Given a bare dtype, the compiler would make a result with no axes a Python number.
    types = _one_or_all([TensorType(MINDSPORE_DTYPES[tensor.dtype]) for tensor in made])
    operator = ms.ops.Custom(f"{bridge}:{entry}", shapes, types, "aot", bprop=backward)
    return operator.add_prim_attr("opforge", identity)


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _thread_count() -> int:
    return max(1, min(int(ms.get_context("runtime_num_threads")), len(os.sched_getaffinity(0))))


def _library(candidate: Native) -> bytes:
    kernel = candidate.kernel(None)
    assert isinstance(kernel, Kernel)
    return _sized(candidate.id.encode()) + _sized(os.fsencode(kernel.path)) + _numbers(kernel.taken)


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
    if kind is Kind.FLOAT:
        return struct.pack("=d", value)
    return _numbers(*value) if kind is Kind.INTS else _numbers(value)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _sized(data: bytes) -> bytes:
    return _numbers(len(data)) + data
