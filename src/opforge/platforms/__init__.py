"""One module for each accelerator. Nothing here imports a framework."""

import threading

from opforge.errors import Error, suggestion
from opforge.platforms import installed
from opforge.platforms.ascend import Ascend
from opforge.platforms.base import Device, Environment, Finding, Platform, Toolchain
from opforge.platforms.compat import Survey, TorchDevice
from opforge.platforms.cpu import Cpu
from opforge.platforms.cuda import Cuda
from opforge.platforms.kunlunxin import Kunlunxin
from opforge.platforms.metax import Metax
from opforge.platforms.musa import Musa
from opforge.platforms.rocm import Rocm

__all__ = [
    "Device",
    "Environment",
    "Finding",
    "Platform",
    "Survey",
    "Toolchain",
    "TorchDevice",
    "broken",
    "get",
    "known",
]

_PLATFORMS: dict[str, Platform] = {
    platform.name: platform
    for platform in (Cpu(), Cuda(), Rocm(), Ascend(), Kunlunxin(), Metax(), Musa())
}
_broken: dict[str, str] = {}
_lock = threading.RLock()
_scanned = False


def known() -> dict[str, Platform]:
    """The built-in platforms, then those that installed packages add."""
    global _scanned
    with _lock:
        if not _scanned:  # Set first, since a package may ask while it loads.
            _scanned = True
            _broken.update(installed.add_platforms(_PLATFORMS))
    return _PLATFORMS


def broken() -> dict[str, str]:
    """The platforms that installed packages declare and that did not load, with the reasons."""
    known()
    return _broken


def get(name: str) -> Platform:
    """The platform of this name, however it is spaced or capitalised."""
    key = name.strip().lower()
    if key in known():
        return known()[key]
    if key in broken():
        raise Error(
            f"the platform {key} did not load",
            found=broken()[key],
            fix="repair or remove the package that adds it",
        )
    raise Error(f"there is no platform {name!r}", fix=suggestion(key, known()))
