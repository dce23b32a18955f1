"""What the builder and the runtime need to know about an accelerator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMPILE_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden")
LINK_FLAGS = ("-shared", "-Wl,--no-undefined", "-Wl,--as-needed", "-Wl,--exclude-libs,ALL")


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    """The command that compiles this platform's sources."""
    host_compiler: tuple[str, ...]
    home: Path | None = None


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


class Platform(ABC):
    name: str
    sources: tuple[str, ...]
    """The file names that hold this platform's kernel; the first one present is built."""
    torch_device: str
    dlpack_device: int
    job_memory_bytes: int = 1 << 30
    """What one compiler process may need."""
    compiler_variables: tuple[str, ...] = ()
    """Environment variables that change what its compiler makes."""

    @abstractmethod
    def toolchain(self) -> Toolchain:
        """Find the compiler, or raise Unavailable with the reason."""

    @abstractmethod
    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        """The builder adds include folders, the project's flags, the source and the output."""

    def depfile_flags(self, depfile: str) -> list[str]:
        return ["-MD", "-MF", depfile]

    def link_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        """The builder adds the object, the output, the project's libraries and then ours."""
        return [*toolchain.host_compiler, *LINK_FLAGS]

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        return []

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        """What to build for when nobody says: the devices here, else a common set."""
        return ()

    def parse_arch(self, text: str) -> str | None:
        """An architecture's usual spelling, or None if the text names none of this platform's."""
        return None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        """Whether a library built for these architectures has code for a device."""
        return device_arch in built

    def drives(self, torch: Any) -> bool:
        """Whether this build of PyTorch means this platform by `torch_device`."""
        return True

    @abstractmethod
    def open_torch_device(self, torch: Any, index: int) -> TorchDevice: ...
