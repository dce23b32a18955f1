"""What the accelerators share: an SDK folder with a compiler, device nodes and a listing tool."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opforge.errors import Error, Unavailable
from opforge.platforms import system
from opforge.platforms.base import Device, Environment, Finding, Platform, Toolchain
from opforge.platforms.compat import Survey
from opforge.platforms.tools import QUICK_S, host_compiler, run


class SdkPlatform(Platform):
    home_variables: tuple[str, ...]
    """The first that is set names the SDK."""
    usual_homes: tuple[str, ...]
    compilers: tuple[str, ...]
    """Under the home. The first one present is used."""
    program_folders: tuple[str, ...] = ("bin",)
    library_folders: tuple[str, ...] = ("lib", "lib64")
    libraries: tuple[str, ...] = ()
    usual_archs: tuple[str, ...]
    """What to build for where no device tells."""
    nodes: str
    """A pattern for the names under /dev, one for each device."""
    device_tool: tuple[str, ...]
    """The command that lists devices."""
    device_tool_folders: tuple[str, ...] = ()
    """Where that may be, apart from PATH."""
    visibility_variables: tuple[str, ...] = ()
    """Those that hide every device when they are empty or -1."""

    def home(self, environ: Mapping[str, str] = os.environ) -> Path | None:
        for variable in self.home_variables:
            if setting := environ.get(variable, "").strip():
                home = Path(os.path.abspath(os.path.expanduser(setting)))
                if not os.path.isdir(home):
                    raise Unavailable(f"{variable} is {setting}, which is not a folder")
                if not self.imitator_at(home):
                    return home
        usable = (home for home in self.likely_homes(environ) if not self.imitator_at(home))
        return next(usable, None)

    def likely_homes(self, environ: Mapping[str, str]) -> Iterator[Path]:
        """Where the SDK is when no variable of its own says: by its compiler, else as usual."""
        # Ports of CUDA projects point CUDA_HOME at whichever SDK they use.
        if borrowed := environ.get("CUDA_HOME"):
            yield from filter(self.is_sdk, [Path(borrowed).absolute()])
        for name in dict.fromkeys(map(os.path.basename, self.compilers)):
            if found := shutil.which(name, path=environ.get("PATH")):
                yield from filter(self.is_sdk, Path(found).resolve().parents[1:4])
        yield from filter(os.path.isdir, map(system.path, self.usual_homes))

    def is_sdk(self, folder: Path) -> bool:
        """Whether a folder that nobody named for this platform is its SDK."""
        return system.holds(folder, *self.compilers)

    def imitator_at(self, home: Path) -> str | None:
        """Whose SDK this is, if it is another vendor's in this one's place."""
        return None

    def toolchain(self) -> Toolchain:
        home, variable = self.home(), self.home_variables[0]
        if home is None:
            raise Unavailable(f"no {self.sdk} was found; install it or set {variable}")
        for name in self.compilers:
            if os.path.isfile(home / name):
                return Toolchain((str(home / name),), host_compiler(), home)
        setter = next((name for name in self.home_variables if os.environ.get(name)), None)
        where = f"{setter} is {home}, which" if setter else f"the {self.sdk} at {home}"
        raise Unavailable(f"{where} has no {self.compilers[0]}")

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        assert toolchain.home is not None
        search = [f"-L{path}" for path in system.folders(toolchain.home, *self.library_folders)]
        return [*search, *(f"-l{name}" for name in self.libraries)]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        return self.device_archs() or self.usual_archs

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        listed = self.read_devices(self.ask_device_tool(self.device_tool[1:], timeout_s))
        return listed or [
            Device(f"/dev/{node.name}") for node in system.entries("/dev", self.nodes)
        ]

    def ask_device_tool(self, arguments: Sequence[str], timeout_s: float = QUICK_S) -> str:
        """What the tool prints, or nothing if it is not installed."""
        folders = [*os.get_exec_path(), *map(str, map(system.path, self.device_tool_folders))]
        tool = shutil.which(self.device_tool[0], path=os.pathsep.join(folders))
        return run([tool, *arguments], timeout_s) if tool else ""

    def read_devices(self, report: str) -> list[Device]:
        """The devices in what the tool printed."""
        return []

    def environment(self, environ: Mapping[str, str]) -> Environment:
        if (home := self.home(environ)) is None:
            return Environment()
        return Environment(
            dict.fromkeys(self.home_variables[:2], str(home)),
            {
                "PATH": [home / name for name in self.program_folders],
                "LD_LIBRARY_PATH": [home / name for name in self.library_folders],
            },
        )

    def findings(self, survey: Survey) -> Iterator[Finding]:
        for variable in self.home_variables:
            setting = os.environ.get(variable)
            if setting and (owner := self.imitator_at(Path(setting).absolute())):
                yield Finding(
                    "note",
                    "another-vendors-sdk",
                    f"{variable} is {setting}, which is {owner}, so {self.name} ignores it",
                    f"nothing, unless you meant it to name a {self.sdk}",
                )
        for variable in self.visibility_variables if survey.devices else ():
            if (setting := os.environ.get(variable, "0")).strip() in ("", "-1"):
                summary = f"{variable} is {setting or 'empty'}, which hides every device"
                yield Finding("error", "devices-hidden", summary, f"unset {variable}")
        nodes = system.entries("/dev", self.nodes) if survey.devices else []
        if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
            yield Finding(
                "error",
                "device-not-permitted",
                f"this user may not open {nodes[0]}",
                f"join the group that `ls -l {nodes[0]}` shows, and log in again",
            )

    def only_arch(self, archs: Sequence[str]) -> str:
        """For compilers that put one architecture in an object."""
        if len(archs) != 1:
            raise Error(
                f"a library for {self.name} holds one architecture",
                found=", ".join(archs),
                fix="build once for each, with --arch",
            )
        return archs[0]
