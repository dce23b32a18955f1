"""How PyTorch reaches the devices of each built-in platform: architecture, stream and capture."""

import dataclasses
import functools
from typing import Any

from opforge.platforms.ascend import Ascend
from opforge.platforms.base import Platform, TorchDevice
from opforge.platforms.cpu import Cpu
from opforge.platforms.cuda import Cuda
from opforge.platforms.kunlunxin import Kunlunxin
from opforge.platforms.metax import Metax
from opforge.platforms.musa import Musa
from opforge.platforms.rocm import Rocm

_METAX_FAMILIES = {
    80: "xcore1000",
    86: "xcore1500",
    87: "xcore1600",
    88: "xcore1600",
    89: "xcore1600",
}
"""What torch.cuda reports for each family, in NVIDIA's terms."""


@functools.singledispatch
def open_built_in(platform: Platform, torch: Any, index: int) -> TorchDevice:
    return TorchDevice()


@open_built_in.register
def _cpu(platform: Cpu, torch: Any, index: int) -> TorchDevice:
    return TorchDevice(empty_strided=getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None))


@open_built_in.register
def _cuda(platform: Cuda, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.cuda.get_device_capability(index)
    return _like_cuda(torch, f"sm_{major}{minor}")


@open_built_in.register
def _rocm(platform: Rocm, torch: Any, index: int) -> TorchDevice:
    return _like_cuda(torch, torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0])


@open_built_in.register
def _metax(platform: Metax, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.cuda.get_device_capability(index)
    return _like_cuda(torch, _METAX_FAMILIES.get(10 * major + minor))


@open_built_in.register
def _kunlunxin(platform: Kunlunxin, torch: Any, index: int) -> TorchDevice:
    # The device's name and capability, as torch.cuda gives them, are made up.
    access = _like_cuda(torch, next(iter(platform.device_archs()), None))
    return dataclasses.replace(access, empty_strided=None)


@open_built_in.register
def _ascend(platform: Ascend, torch: Any, index: int) -> TorchDevice:
    # torch_npu queues launches on the host. Reading npu_stream empties that queue, and so keeps
    # ours in order; its quicker _npu_getCurrentRawStreamNoWait does not.
    arch = platform.parse_arch(torch.npu.get_device_name(index))
    return _extension(torch.npu, arch, "npu_stream")


@open_built_in.register
def _musa(platform: Musa, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.musa.get_device_capability(index)
    return _extension(torch.musa, f"mp_{major}{minor}", "musa_stream")


def _extension(module: Any, arch: str | None, stream_attribute: str) -> TorchDevice:
    """A device as the public functions of its module, such as torch.npu, give it."""
    return TorchDevice(
        arch=arch,
        stream=lambda index: int(getattr(module.current_stream(index), stream_attribute)),
        capturing=getattr(module, "is_current_stream_capturing", None),
        current_index=module.current_device if module.device_count() > 1 else None,
    )


def _like_cuda(torch: Any, arch: str | None) -> TorchDevice:
    """A device of any stack that PyTorch calls cuda. Ports may lack the quick private functions."""
    public, private = _extension(torch.cuda, arch, "cuda_stream"), torch._C
    return TorchDevice(
        arch=arch,
        stream=getattr(private, "_cuda_getCurrentRawStream", public.stream),
        capturing=getattr(private, "_cuda_isCurrentStreamCapturing", public.capturing),
        current_index=public.current_index
        and getattr(private, "_cuda_getDevice", public.current_index),
        empty_strided=getattr(private._dynamo.guards, "_empty_strided_cuda", None),
    )
