"""One module for each accelerator. Nothing here imports a framework."""

from opforge.errors import Error, suggestion
from opforge.platforms.base import Platform, Toolchain, TorchDevice
from opforge.platforms.cpu import Cpu
from opforge.platforms.cuda import Cuda

__all__ = ["Platform", "Toolchain", "TorchDevice", "get", "known"]

_PLATFORMS = {platform.name: platform for platform in (Cpu(), Cuda())}


def known() -> dict[str, Platform]:
    return _PLATFORMS


def get(name: str) -> Platform:
    """The platform of this name, however it is spaced or capitalised."""
    key = name.strip().lower()
    if key not in known():
        raise Error(f"there is no platform {name!r}", fix=suggestion(key, known()))
    return known()[key]
