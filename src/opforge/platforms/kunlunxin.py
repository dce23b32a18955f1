"""KunlunXin's XPUs. They share that name, and xpu-smi's, with Intel's GPUs, and nothing else."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opforge.errors import Unavailable
from opforge.platforms import system
from opforge.platforms.base import COMPILE_FLAGS, Device, Environment, Toolchain
from opforge.platforms.sdk import SdkPlatform
from opforge.platforms.tools import QUICK_S, host_compiler

_CHIPS = {"P800": "xpu3", "R200": "xpu2", "R300": "xpu2", "K200": "xpu1"}


class Kunlunxin(SdkPlatform):
    name = "kunlunxin"
    sources = ("kunlunxin.xpu",)
    dlpack_device = 2
    sdk = "KunlunXin SDK"
    home_variables = ("XPU_HOME", "KUNLUN_HOME")
    usual_homes = ("/usr/local/xpu", "/opt/kunlunxin")
    compilers = ("xtdk/bin/clang++", "XTDK/bin/clang++")
    # The compiler's folder stays off PATH, where its clang++ would hide the host's.
    program_folders = ("bin", "xre/bin")
    library_folders = ("lib", "so", "lib64", "xre/so", "xccl/so")
    libraries = ("xpurt",)
    usual_archs = ("xpu3",)
    nodes = r"xpu\d+"
    device_tool = ("xpu-smi", "-L")

    def likely_homes(self, environ: Mapping[str, str]) -> Iterator[Path]:
        return filter(os.path.isdir, map(system.path, self.usual_homes))

    def _parts(self, environ: Mapping[str, str]) -> list[Path]:
        """The runtime, the libraries and the compiler are often unpacked in different places."""
        if (home := self.home(environ)) is None:
            return []
        named = (
            Path(text).absolute() for name in self.home_variables if (text := environ.get(name))
        )
        return list(dict.fromkeys([home, *named, *self.likely_homes(environ)]))

    def toolchain(self) -> Toolchain:
        parts = self._parts(os.environ)
        compilers = [part / name for part in parts for name in self.compilers]
        if setting := os.environ.get("XTDK_HOME"):
            compilers = [Path(setting, "bin/clang++").absolute()]
        if parts and (compiler := next(filter(os.path.isfile, compilers), None)):
            return Toolchain((str(compiler),), host_compiler(), parts[0])
        if parts:
            raise Unavailable(f"there is no {compilers[0]}; unpack XTDK and name it in XTDK_HOME")
        return super().toolchain()

    def version(self, home: Path | None) -> str | None:
        if home is None:
            return None
        files = (home / "version.txt", home / "xre/version.txt")
        found = (system.search(file, r"(\d+(?:\.\d+)+)") for file in files)
        linked = re.fullmatch(r"xpu-(\d[\d.]*)", home.resolve().name)
        return next(filter(None, found), linked[1] if linked else None)

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        return [
            *toolchain.compiler,
            *("-x", "xpu", f"--xpu-arch={self.only_arch(archs)}"),
            *(f"--target={os.uname().machine}-linux-gnu", "-fno-builtin"),
            *("-O2" if flag == "-O3" else flag for flag in COMPILE_FLAGS),
            *(f"-I{folder}" for folder in self._folders("include", "xre/include")),
        ]

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        return [*(f"-L{folder}" for folder in self._folders(*self.library_folders)), "-lxpurt"]

    def _folders(self, *names: str) -> list[Path]:
        return [path for part in self._parts(os.environ) for path in system.folders(part, *names)]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        return super().default_archs(toolchain)[:1]

    def parse_arch(self, text: str) -> str | None:
        match = re.fullmatch(r"xpu\d", text.strip().lower())
        return match[0] if match else _CHIPS.get(text.strip().upper())

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        named = any(map(os.environ.get, self.home_variables))
        if named or system.holds(system.path("/dev"), "xpuctrl", "xpu0") or self.home():
            return super().devices(timeout_s)
        return []

    def read_devices(self, report: str) -> list[Device]:
        # Some releases give the model after the colon, and others the PCI address.
        models = re.findall(r"^XPU \d+: *([A-Z]\d+)?", report, re.MULTILINE)
        return [Device(model or "KunlunXin XPU", _CHIPS.get(model)) for model in models]

    def environment(self, environ: Mapping[str, str]) -> Environment:
        parts = self._parts(environ)
        return Environment(
            {"XPU_HOME": str(parts[0])} if parts else {},
            {
                "PATH": [part / name for part in parts for name in self.program_folders],
                "LD_LIBRARY_PATH": [part / name for part in parts for name in self.library_folders],
            },
        )
