"""Checks a call's arguments, eager or in a graph, and describes them to the runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms

from opforge import platforms
from opforge.contract import Contract, DType, Tensor, dtypes
from opforge.contract.autocast import NARROW, casts
from opforge.contract.signature import Kind, Parameter
from opforge.errors import Error
from opforge.frameworks import arguments
from opforge.frameworks.arguments import Variable
from opforge.runtime.adapter import Call, Device, count_cores, fresh

MINDSPORE_DTYPES: dict[DType, Any] = {
    dtype: getattr(ms, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(ms, name)
} | {dtypes.bool_: ms.bool_}
OWN_DTYPES = {theirs: ours for ours, theirs in MINDSPORE_DTYPES.items()}
_UNKNOWN_RANK = (-2,)


def own_dtype(dtype: Any) -> DType:
    """One that opforge does not know keeps its name, for the contract to refuse."""
    return OWN_DTYPES.get(dtype) or DType(str(dtype).lower(), -1, 0)


def mindspore_value(value: Any) -> Any:
    """An argument as MindSpore would have it: only a DType differs."""
    return MINDSPORE_DTYPES[value] if isinstance(value, DType) else value


def count_threads() -> int:
    return max(1, min(int(ms.get_context("runtime_num_threads")), count_cores()))


def host_device() -> Device:
    if (target := ms.get_context("device_target")) != "CPU":
        raise Error(
            "under MindSpore, opforge's operators run on the CPU only",
            found=f"the device {target}",
            fix='mindspore.set_device("CPU")',
        )
    return Device("mindspore", "cpu", 0, platforms.get("cpu"), None, count_threads)


def make_call(values: Sequence[Any], outputs: tuple[Tensor, ...]) -> Call:
    """MindSpore hands a custom operator contiguous tensors, and the bridge sees to alignment."""
    if any(output.strides is not None for output in outputs):
        raise Error(
            "MindSpore's results are contiguous, and this operator gives one another dim_order",
            fix="call it from PyTorch, or have its contract follow an input's dim_order",
        )
    views = [fresh(value) if isinstance(value, Tensor) else value for value in values]
    return Call(views, outputs, host_device())


def mixed_precision(contract: Contract, values: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    """The values after any casts, and MindSpore's dtype for each argument that needs one.

    MindSpore does not say whether amp is on. Its sign is a 16-bit tensor that meets another dtype.
    """
    lower = contract.leading_tensor(values).dtype
    shared = (tensor.dtype for _, tensor in contract.each_tensor(values, contract.shared))
    if lower not in NARROW or all(dtype == lower for dtype in shared):
        return values, {}
    target, indices = casts(contract, values, lambda tensor: tensor.dtype, lower)
    cast = contract.map_tensors(lambda tensor: tensor.like(dtype=target), values, indices)
    return cast, dict.fromkeys(indices, MINDSPORE_DTYPES[target])


def eager_values(contract: Contract, args: Sequence[Any]) -> list[Any]:
    """Each tensor as its shape and dtype, and every other argument as a plain value."""
    described = [
        Tensor(arg.shape, own_dtype(arg.dtype)) if isinstance(arg, ms.Tensor) else arg
        for arg in args
    ]
    return _checked(contract, described)


def graph_values(contract: Contract, abstracts: Sequence[Mapping[str, Any]]) -> list[Any]:
    """The same, from what the compiler knows. A size that it does not know is -1."""
    values = _checked(contract, [_from_abstract(abstract) for abstract in abstracts])
    for index in contract.tensors:
        if values[index] is not None and values[index].shape == _UNKNOWN_RANK:
            problem = f"in a graph, {contract.names[index]} must have a fixed number of axes"
            raise contract.refusal(problem, values, arguments.show)
    return values


def _from_abstract(abstract: Mapping[str, Any]) -> Any:
    dtype, value = abstract["dtype"], abstract["value"]
    if isinstance(value, ms.Type):
        return value
    if hasattr(dtype, "element_type"):
        return Tensor(tuple(abstract["shape"]), own_dtype(dtype.element_type()))
    if isinstance(dtype, list | tuple) and (value is None or None in value):
        return Variable(Kind.INTS)
    if value is not None or dtype is None:
        return value
    if dtype == ms.bool_:
        return Variable(Kind.BOOL)
    return Variable(Kind.FLOAT if own_dtype(dtype).is_floating else Kind.INT)


def _checked(contract: Contract, described: list[Any]) -> list[Any]:
    if contract.lists or contract.optional or contract.drawn:
        raise Error(
            f"{contract.name} cannot be called from MindSpore",
            needs="no list of tensors, optional output or seed that the framework must draw",
            found=contract.signature,
        )
    return arguments.checked(contract, described, _plain)


def _plain(parameter: Parameter, value: Any) -> Any:
    if type(value) is not Variable or parameter.holds_tensors:
        return arguments.plain(parameter, own_dtype(value) if isinstance(value, ms.Type) else value)
    fits = value.kind is parameter.kind or (value.kind, parameter.kind) == (Kind.INT, Kind.FLOAT)
    if not (fits and parameter.launch_only and value.kind is not Kind.INTS):
        raise arguments.WrongType(
            f"in a graph, {parameter.name} must be a constant {parameter.type_name}"
        )
    return value
