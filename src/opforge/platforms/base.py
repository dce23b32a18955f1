"""What the builder, the runtime and the commands need to know about an accelerator."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from opforge.errors import Unavailable
from opforge.platforms import compat
from opforge.platforms.compat import Hooks, Survey
from opforge.platforms.tools import QUICK_S, ToolFailure

COMPILE_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden")
TRACE = "-Wl,--trace,--trace"
"""Has the linker list what it reads, for the cache. Twice adds the members of thin archives."""
LINK_FLAGS = ("-shared", "-Wl,--no-undefined", "-Wl,--as-needed", "-Wl,--exclude-libs,ALL", TRACE)


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    """The command that compiles this platform's sources."""
    host_compiler: tuple[str, ...]
    home: Path | None = None


class Device(NamedTuple):
    name: str
    arch: str | None = None
    driver: str | None = None


class Environment(NamedTuple):
    """What a shell needs in order to use an SDK."""

    variables: Mapping[str, str] = {}
    """Each yields to a value that is already set."""
    paths: Mapping[str, Sequence[Path]] = {}
    """Folders for the front of each search path. Those that do not exist are left out."""


class Sanitizer(NamedTuple):
    """How kernels are built and run so that a stray access is reported."""

    flags: Sequence[str]
    link_flags: Sequence[str] = ()
    launcher: Sequence[str] = ()
    """Goes before the command of the process that runs them."""
    variables: Mapping[str, str] = {}
    """For that process. Each is added to any value that it has, after a colon.
    In these and the launcher, {log} stands for the file that findings go to."""


class Finding(NamedTuple):
    severity: Literal["error", "warning", "note"]
    """An error means that the platform's kernels cannot be built or run here."""
    kind: str
    summary: str
    fix: str


class Platform(Hooks, ABC):
    """Only the abstract methods are needed to build and call kernels."""

    name: str
    sources: tuple[str, ...]
    """The file names that hold this platform's kernel; the first one present is built."""
    dlpack_device: int
    sdk: str = ""
    """The SDK's name, as messages give it. Empty if the platform has none."""
    needs_known_arch: bool = False
    """Whether kernels decline a device whose architecture cannot be told."""
    job_memory_bytes: int = 1 << 30
    """What one compiler process may need."""
    compiler_variables: tuple[str, ...] = ()
    """Environment variables that change what its compiler makes."""
    compiler_parts: tuple[str, ...] = ()
    """The programs that its compiler runs, from the SDK's folder. A change to one rebuilds."""
    debug_flags: tuple[str, ...] = ("-O0", "-g")

    @abstractmethod
    def toolchain(self) -> Toolchain:
        """Find the compiler, or raise Unavailable with the reason."""

    @abstractmethod
    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        """The builder adds include folders, the project's flags, the source and the output."""

    def toolchain_for(self, toolchain: Toolchain, source: Path) -> Toolchain:
        """What builds one source, where not every kind needs the vendor's compiler."""
        return toolchain

    def depfile_flags(self, depfile: str) -> list[str]:
        return ["-MD", "-MF", depfile]

    def link_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        """The builder adds the object, the output, the project's libraries and then ours."""
        return [*toolchain.host_compiler, *LINK_FLAGS]

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        return []

    def editor_command(
        self, toolchain: Toolchain, archs: Sequence[str], source: Path, flags: Sequence[str]
    ) -> list[str]:
        """As clangd would compile a source with the project's flags."""
        return [*self.compile_command(toolchain, archs[-1:]), *flags]

    def sanitizer(self, toolchain: Toolchain) -> Sanitizer:
        """Raises Unavailable if there is none here."""
        raise Unavailable(f"opforge knows no sanitizer for {self.name}")

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        """What to build for when nobody says: the devices here, else a common set."""
        return ()

    def why_cannot_target(self, toolchain: Toolchain, archs: Sequence[str]) -> str | None:
        """Why it cannot build for these, so that a kernel is passed over instead of failing."""
        return None

    def parse_arch(self, text: str) -> str | None:
        """An architecture's usual spelling, or None if the text names none of this platform's."""
        return None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        """Whether a library built for these architectures has code for a device."""
        return device_arch in built

    def has_machine_code(self, built: Sequence[str], device_arch: str) -> bool:
        """The same, without counting code that the driver would have to compile first."""
        return self.runs_on(built, device_arch)

    def home(self, environ: Mapping[str, str] = os.environ) -> Path | None:
        """The SDK's folder, which may hold no compiler. Raises Unavailable for a wrong setting."""
        return None

    def version(self, home: Path | None) -> str | None:
        return None

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        """Raises ToolFailure if the vendor's tool hangs or fails."""
        return ()

    def device_archs(self) -> tuple[str, ...]:
        """The architectures of the devices here. Empty if there are none, or none can be told."""
        try:
            devices = self.devices(2 * QUICK_S)
        except ToolFailure:
            return ()
        return tuple(sorted({device.arch for device in devices if device.arch}))

    def why_driver_refuses(self, toolkit: str) -> str | None:
        """Why the driver here cannot run what that version of the SDK built, with the fix."""
        return None

    def why_driver_cannot_compile(self, toolkit: str | None, device_arch: str) -> str | None:
        """The same, for a library that runs on the device but has no machine code for it."""
        return None

    def environment(self, environ: Mapping[str, str]) -> Environment:
        return Environment()

    def findings(self, survey: Survey) -> Iterable[Finding]:
        """The conflicts that only this platform knows of."""
        return ()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The first release defined compat.py's names here."""
        return getattr(compat, name)
