"""Which build of PyTorch belongs to each built-in platform, and how it reaches that one's devices.

`opforge doctor` asks too, so importing this module does not import PyTorch.
"""

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from opforge import platforms
from opforge.platforms import ascend, cpu, cuda, imitators, kunlunxin, metax, musa, rocm
from opforge.platforms.base import Platform
from opforge.platforms.compat import TorchDevice

_IMITATORS = r"\+.*(corex|das|dtk|ppu|gcu|metax|maca)"
"""In the local part of PyTorch's version."""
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


class Port(NamedTuple):
    """platforms/compat.py describes the fields."""

    device: str | None = None
    open: Callable[[Any, Any, int], TorchDevice] = lambda platform, torch, index: TorchDevice()
    recognises: Callable[[Any], bool] = lambda torch: True
    package: str | None = None


def port_of(kind: type) -> Port:
    """By class, so that a subclass of a built-in platform inherits its port."""
    return next((_PORTS[each] for each in kind.__mro__ if each in _PORTS), Port())


def drives(platform: Any, torch: Any) -> bool:
    """An imitation's PyTorch passes for its original's too, and is listed later. The last wins."""
    same = [e for e in platforms.known().values() if e.torch_device == platform.torch_device]
    later = same[same.index(platform) + 1 :] if platform in same else []
    recognised = platform.torch_device and platform.recognises(torch)
    return bool(recognised) and not any(each.recognises(torch) for each in later)


def _is_genuine(torch: Any, stack: str, own_node: str | None = None) -> bool:
    return getattr(torch.version, stack, None) is not None and not (
        re.search(_IMITATORS, str(torch.__version__)) or imitators.has_device(own_node)
    )


def _is_metax(torch: Any) -> bool:
    return getattr(torch.version, "maca", None) is not None or "+metax" in str(torch.__version__)


def _is_kunlunxin(torch: Any) -> bool:
    """Its PyTorch is NVIDIA's build, with a package that takes over torch.cuda."""
    return "torch_xmlir" in sys.modules or importlib.util.find_spec("torch_xmlir") is not None


def _open_cpu(platform: Platform, torch: Any, index: int) -> TorchDevice:
    from opforge.frameworks.torch import compat

    return TorchDevice(empty_strided=compat.empty_strided_cpu)


def _open_cuda(platform: Platform, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.cuda.get_device_capability(index)
    return _like_cuda(torch, f"sm_{major}{minor}")


def _open_rocm(platform: Platform, torch: Any, index: int) -> TorchDevice:
    return _like_cuda(torch, torch.cuda.get_device_properties(index).gcnArchName)


def _open_metax(platform: Platform, torch: Any, index: int) -> TorchDevice:
    major, minor = torch.cuda.get_device_capability(index)
    return _like_cuda(torch, _METAX_FAMILIES.get(10 * major + minor))


def _open_kunlunxin(platform: Platform, torch: Any, index: int) -> TorchDevice:
    # The device's name and capability, as torch.cuda gives them, are made up.
    access = _like_cuda(torch, next(iter(platform.device_archs()), None))
    return dataclasses.replace(access, empty_strided=None)


def _open_ascend(platform: Platform, torch: Any, index: int) -> TorchDevice:
    # torch_npu queues launches on the host. Reading npu_stream empties that queue, and so keeps
    # ours in order; its quicker _npu_getCurrentRawStreamNoWait does not.
    arch = ascend.arch_of_chip(torch.npu.get_device_name(index))
    access = _extension(torch.npu, arch, "npu_stream")
    return dataclasses.replace(access, private_format=_private_npu_format)


def _private_npu_format(tensor: Any) -> str | None:
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if number in _PLAIN_NPU_FORMATS:
        return None
    return _PRIVATE_NPU_FORMATS.get(number, f"format {number}")


def _open_musa(platform: Platform, torch: Any, index: int) -> TorchDevice:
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
    from opforge.frameworks.torch import compat

    return compat.quicker_cuda(_extension(torch.cuda, arch, "cuda_stream"), torch)


_PORTS: dict[type, Port] = {
    cpu.Cpu: Port("cpu", _open_cpu),
    cuda.Cuda: Port("cuda", _open_cuda, lambda torch: _is_genuine(torch, "cuda", "nvidiactl")),
    rocm.Rocm: Port("cuda", _open_rocm, lambda torch: _is_genuine(torch, "hip")),
    ascend.Ascend: Port("npu", _open_ascend, package="torch_npu"),
    kunlunxin.Kunlunxin: Port("cuda", _open_kunlunxin, _is_kunlunxin),
    metax.Metax: Port("cuda", _open_metax, _is_metax),
    musa.Musa: Port("musa", _open_musa, package="torch_musa"),
}
