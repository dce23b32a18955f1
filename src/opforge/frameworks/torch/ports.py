"""Which build of PyTorch belongs to each built-in platform. PyTorch is not imported here."""

import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from opforge import platforms
from opforge.platforms import ascend, cpu, cuda, imitators, kunlunxin, metax, musa, rocm

_IMITATORS = r"\+.*(corex|das|dtk|ppu|gcu|metax|maca)"
"""In the local part of PyTorch's version."""


class Port(NamedTuple):
    """platforms/compat.py describes the fields."""

    device: str | None = None
    package: str | None = None
    recognises: Callable[[Any], bool] = lambda torch: True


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


_PORTS: dict[type, Port] = {
    cpu.Cpu: Port("cpu"),
    cuda.Cuda: Port("cuda", recognises=lambda torch: _is_genuine(torch, "cuda", "nvidiactl")),
    rocm.Rocm: Port("cuda", recognises=lambda torch: _is_genuine(torch, "hip")),
    ascend.Ascend: Port("npu", "torch_npu"),
    kunlunxin.Kunlunxin: Port("cuda", recognises=_is_kunlunxin),
    metax.Metax: Port("cuda", recognises=_is_metax),
    musa.Musa: Port("musa", "torch_musa"),
}
