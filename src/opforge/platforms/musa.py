"""Moore Threads' GPUs, through MUSA."""

import re
from collections.abc import Sequence
from pathlib import Path

from opforge.platforms import system
from opforge.platforms.base import COMPILE_FLAGS, Device, Toolchain
from opforge.platforms.sdk import SdkPlatform

_MODELS = {"MTT S80": "mp_21", "MTT S3000": "mp_21", "MTT S4000": "mp_22", "MTT S5000": "mp_31"}


class Musa(SdkPlatform):
    name = "musa"
    sources = ("musa.mu", "gpu.cu")
    dlpack_device = 12
    sdk = "MUSA toolkit"
    home_variables = ("MUSA_HOME", "MUSA_PATH", "MUSA_ROOT")
    usual_homes = ("/usr/local/musa",)
    compilers = ("bin/mcc",)
    libraries = ("musart",)
    usual_archs = ("mp_22",)
    nodes = r"mtgpu\.?\d+"
    device_tool = ("mthreads-gmi", "-L")

    def is_sdk(self, folder: Path) -> bool:
        # MATLAB's compiler is named mcc too.
        marked = system.holds(folder, "include/musa_runtime.h") or self.version(folder) is not None
        return marked and super().is_sdk(folder)

    def version(self, home: Path | None) -> str | None:
        section = r'"musa_toolkits"\s*:\s*\{[^}]*?"version"\s*:\s*"([^"]+)"'
        return system.search(home / "version.json", section) if home else None

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        return [
            *toolchain.compiler,
            *("-x", "musa", "-mtgpu", f"--musa-path={toolchain.home}", *COMPILE_FLAGS),
            *(f"--offload-arch={arch}" for arch in archs),
            f"-I{toolchain.home}/include",
        ]

    def parse_arch(self, text: str) -> str | None:
        match = re.fullmatch(r"mp_?(\d\d)", text.strip().lower())
        return f"mp_{match[1]}" if match else None

    def read_devices(self, report: str) -> list[Device]:
        models = re.findall(r"^GPU \d+ *: *(.+?) *(?:\(|UUID|$)", report, re.MULTILINE)
        return [Device(model, _MODELS.get(model)) for model in models]
