"""The released names by which a platform speaks of PyTorch. No other module here names one.

A platform from another package sets them, and so stays one module. For the built-in platforms
they only forward to frameworks/torch. Another framework adds nothing here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from opforge.errors import Error

if TYPE_CHECKING:
    from opforge.platforms.base import Device, Toolchain


@dataclass(frozen=True)
class TorchDevice:
    """How to work with one of PyTorch's devices. The functions run on every call."""

    arch: str | None = None
    stream: Callable[[int], int] | None = None
    """Gives the raw handle of a device index's current stream."""
    capturing: Callable[[], bool] | None = None
    """Whether the current stream is being captured into a graph."""
    current_index: Callable[[], int] | None = None
    """The index of the current device. None where there is only one."""
    empty_strided: Callable[..., Any] | None = None
    """A quicker torch.empty_strided(shape, strides, dtype) for the current device."""
    private_format: Callable[[Any], str | None] | None = None
    """Names a tensor's layout if its strides do not describe it. Kernels decline such a tensor."""


class Survey(NamedTuple):
    """What doctor found of one platform."""

    home: Path | None = None
    version: str | None = None
    toolchain: "Toolchain | None" = None
    devices: Sequence["Device"] = ()
    torch: Any = None
    """PyTorch's `__version__` and `version`, read from its files, if it drives this platform."""


def _ports() -> Any:
    from opforge.frameworks.torch import ports  # It imports this package.

    return ports


class _FromPort:
    """A class attribute that a subclass may replace with a plain value."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, platform: object, kind: type) -> Any:
        return getattr(_ports().port_of(kind), self._field)


class Hooks:
    torch_device: Any = _FromPort("device")
    """The type of its devices in PyTorch, such as "cuda". None if PyTorch cannot use them."""
    torch_package: Any = _FromPort("package")
    """The package that adds that device, where PyTorch itself lacks it."""

    def recognises(self, torch: Any) -> bool:
        """Whether this is a build of PyTorch for the platform. Reads only versions."""
        return bool(_ports().port_of(type(self)).recognises(torch))

    def drives(self, torch: Any) -> bool:
        """Whether this build of PyTorch means this platform, and no other, by `torch_device`."""
        return bool(_ports().drives(self, torch))

    def open_torch_device(self, torch: Any, index: int) -> TorchDevice:
        """Gives a device's architecture and streams."""
        if (port := _ports().port_of(type(self))).device is None:  # Kernels would get no stream.
            raise Error(f"{type(self).__name__} sets torch_device, and lacks open_torch_device")
        return cast(TorchDevice, port.open(self, torch, index))
