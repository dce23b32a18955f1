"""MetaX's GPUs, through MACA."""

import re
from collections.abc import Sequence
from pathlib import Path

from opforge.platforms import system
from opforge.platforms.base import COMPILE_FLAGS, Device, Toolchain
from opforge.platforms.sdk import SdkPlatform


class Metax(SdkPlatform):
    name = "metax"
    sources = ("metax.maca", "gpu.cu")
    dlpack_device = 2
    sdk = "MACA SDK"
    home_variables = ("MACA_PATH", "MACA_HOME", "MACA_ROOT")
    usual_homes = ("/opt/maca",)
    compilers = ("mxgpu_llvm/bin/mxcc",)
    program_folders = ("bin", "mxgpu_llvm/bin")
    library_folders = ("lib", "lib64", "mxgpu_llvm/lib")
    libraries = ("mcruntime",)
    usual_archs = ("xcore1000",)
    needs_known_arch = True
    nodes = "mxcd"
    device_tool = ("mx-smi", "-L")
    device_tool_folders = ("/opt/mxdriver/bin",)

    def version(self, home: Path | None) -> str | None:
        return system.search(home / "Version.txt", r"(\d+(?:\.\d+)+)") if home else None

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        assert toolchain.home is not None
        return [
            *toolchain.compiler,
            *("-x", "maca", f"--maca-path={toolchain.home}", *COMPILE_FLAGS),
            *(f"-offload-arch={arch}" for arch in archs),
            *(f"-I{path}" for path in system.folders(toolchain.home, "include", "include/mcr")),
        ]

    def parse_arch(self, text: str) -> str | None:
        match = re.fullmatch(r"xcore\d{4}", text.strip().lower())
        return match[0] if match else None

    def read_devices(self, report: str) -> list[Device]:
        # Boards named C600 come from two families, so only a framework can tell theirs.
        return [
            Device(model, "xcore1000" if re.search("C5[05]0", model) else None)
            for model in re.findall(r"^GPU[# ]\d+:? +(\S+)", report, re.MULTILINE)
        ]
