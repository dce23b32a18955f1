"""Checks a call's Python arguments and describes it to the runtime."""

from collections.abc import Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor
from opforge.contract.signature import Kind, Parameter
from opforge.frameworks import arguments
from opforge.frameworks.torch import compat
from opforge.frameworks.torch.devices import Place, own_dtype, own_value, place_of, torch_value
from opforge.runtime.adapter import Call, View

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.fx.Proxy)


def plain_arguments(contract: Contract, args: Sequence[Any]) -> list[Any]:
    """The arguments with NumPy's numbers and the like made plain. A wrong type raises."""
    return arguments.checked(contract, args, _plain, _type_name, _show)


def common_device(contract: Contract, args: Sequence[Any]) -> torch.device:
    device: torch.device = contract.leading_tensor(args).device
    if any(tensor.device != device for _, tensor in contract.each_tensor(args)):
        raise contract.refusal("the tensors must be on one device", args, _show)
    return device


def describe_call(contract: Contract, args: Sequence[Any]) -> tuple[Call, Place]:
    """Run the contract on arguments of the right types."""
    place = place_of(common_device(contract, args))
    values = contract.map_tensors(_view, list(map(own_value, args)))
    arguments.refuse_broadcast_writes(contract, values)
    private = private_layouts(contract, args, place)
    return Call(values, contract.infer(values), place.device, private), place


def private_layouts(contract: Contract, args: Sequence[Any], place: Place) -> str | None:
    if (name_of := place.access.private_format) is None:
        return None
    formats = ((index, name_of(tensor)) for index, tensor in contract.each_tensor(args))
    found = (f"{contract.names[index]} is in the format {name}" for index, name in formats if name)
    return ", ".join(dict.fromkeys(found)) or None


def require_memory(contract: Contract, args: Sequence[Any]) -> None:
    for index, tensor in contract.each_tensor(args):
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            problem = f"the memory of {contract.names[index]} has been freed"
            raise contract.refusal(problem, args, _show)


def _plain(parameter: Parameter, value: Any) -> Any:
    if parameter.kind is Kind.TENSOR and torch.overrides.is_tensor_like(value):
        return _dense(parameter.name, value)
    if parameter.kind is Kind.TENSORS and isinstance(value, list | tuple):
        return [_dense(f"{parameter.name}[{place}]", item) for place, item in enumerate(value)]
    if _is_symbolic(value):
        return value
    return torch_value(parameter.plain(own_value(_unboxed(value))))


def _dense(name: str, value: Any) -> Any:
    if not torch.overrides.is_tensor_like(value):
        raise arguments.WrongType(f"{name} must be Tensor, not {type(value).__name__}")
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
        raise arguments.WrongType(f"{name} must be a dense tensor")
    return value


def _view(tensor: torch.Tensor) -> View:
    address, dtype = tensor.data_ptr() | 256, own_dtype(tensor.dtype)
    return View(
        tuple(tensor.shape), dtype, tensor.stride(), address & -address, tensor.is_contiguous()
    )


def _unboxed(value: Any) -> Any:
    """The number in a NumPy scalar or a CPU tensor of no axes, if reading it loses nothing."""
    if isinstance(value, torch.Tensor) and (value.requires_grad or not value.is_cpu):
        return value
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_symbolic(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    traced = (*_SYMBOLIC, torch.Tensor) if compat.is_tracing() else _SYMBOLIC
    return any(isinstance(item, traced) for item in items)


def _type_name(value: Any) -> str:
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return "a nested tensor"
        layout = "" if value.layout == torch.strided else f" ({value.layout})"
        return f"{Tensor(tuple(value.shape), own_dtype(value.dtype))} on {value.device}{layout}"
    return arguments.show(value)
