"""How PyTorch reaches the devices of each built-in platform: architecture, stream and capture."""

import dataclasses
import functools
import sys
from typing import Any

from opforge.frameworks.torch import compat
from opforge.platforms.ascend import Ascend, arch_of_chip
from opforge.platforms.compat import TorchDevice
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
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
"""NCHW, NHWC, ND and NCDHW, which torch_npu calls base formats."""
_PRIVATE_NPU_FORMATS = {3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ"}


@functools.singledispatch
def open_built_in(platform: object, torch: Any, index: int) -> TorchDevice:
    return TorchDevice()


@open_built_in.register
def _cpu(platform: Cpu, torch: Any, index: int) -> TorchDevice:
    return TorchDevice(empty_strided=compat.empty_strided_cpu)


@open_built_in.register
def _cuda(platform: Cuda, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.cuda.get_device_capability(index)
    return _like_cuda(torch, f"sm_{major}{minor}")


@open_built_in.register
def _rocm(platform: Rocm, torch: Any, index: int) -> TorchDevice:
    return _like_cuda(torch, torch.cuda.get_device_properties(index).gcnArchName)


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
    access = _extension(torch.npu, arch_of_chip(torch.npu.get_device_name(index)), "npu_stream")
    return dataclasses.replace(access, private_format=_private_npu_format)


def _private_npu_format(tensor: Any) -> str | None:
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if number in _PLAIN_NPU_FORMATS:
        return None
    return _PRIVATE_NPU_FORMATS.get(number, f"format {number}")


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
    """A device of any stack that PyTorch calls cuda."""
    return compat.quicker_cuda(_extension(torch.cuda, arch, "cuda_stream"), torch)
