"""PyTorch's devices and dtypes in opforge's terms."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from opforge import platforms
from opforge.contract import DType, dtypes
from opforge.platforms import TorchDevice
from opforge.runtime.adapter import Device, Thunk, View

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()
}
OWN_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def own_dtype(dtype: torch.dtype) -> DType:
    """One that opforge does not know keeps its name, for the contract to refuse."""
    return OWN_DTYPES.get(dtype) or DType(str(dtype).removeprefix("torch."), -1, 0)


def torch_value(value: Any) -> Any:
    """An argument as PyTorch would have it: only a DType differs."""
    return TORCH_DTYPES[value] if isinstance(value, DType) else value


def own_value(value: Any) -> Any:
    return own_dtype(value) if isinstance(value, torch.dtype) else value


class Place(NamedTuple):
    """One device, in both vocabularies."""

    torch_device: torch.device
    device: Device
    access: TorchDevice

    def allocator(self, view: View) -> Thunk:
        arguments = (view.shape, view.strides, TORCH_DTYPES[view.dtype])
        return self.access.empty_strided or self._empty_strided, arguments

    def is_current(self) -> bool:
        current_index = self.access.current_index
        return current_index is None or current_index() == self.device.number

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        if self.is_current():
            return contextlib.nullcontext()
        guard: contextlib.AbstractContextManager[Any]
        guard = torch.get_device_module(self.torch_device).device(self.device.number)
        return guard

    def _empty_strided(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.torch_device)


@functools.cache
def place_of(device: torch.device) -> Place:
    number = device.index or 0
    for platform in platforms.known().values():
        if platform.torch_device == device.type and platform.drives(torch):
            access = platform.open_torch_device(torch, number)
            return Place(
                device,
                Device("torch", device.type, number, platform, access.arch, torch.get_num_threads),
                access,
            )
    return Place(device, Device("torch", device.type, number, None, None), TorchDevice())
