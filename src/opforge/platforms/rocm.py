"""AMD GPUs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opforge.platforms import imitators, system
from opforge.platforms.base import COMPILE_FLAGS, Device, Finding, Survey, Toolchain
from opforge.platforms.sdk import SdkPlatform
from opforge.platforms.tools import QUICK_S, release

_PCI_VENDOR = 0x1002


class Rocm(SdkPlatform):
    name = "rocm"
    sources = ("rocm.hip", "gpu.cu")
    torch_device = "cuda"
    dlpack_device = 10
    compiler_variables = ("HIPCC_COMPILE_FLAGS_APPEND", "HIP_DEVICE_LIB_PATH", "HIP_PATH")
    compiler_parts = tuple(f"llvm/bin/{name}" for name in ("clang", "clang++", "lld"))
    sdk = "ROCm SDK"
    home_variables = ("ROCM_HOME", "ROCM_PATH")
    usual_homes = ("/opt/rocm",)
    compilers = ("bin/amdclang++", "lib/llvm/bin/amdclang++", "llvm/bin/clang++", "bin/hipcc")
    libraries = ("amdhip64",)
    usual_archs = ("gfx90a", "gfx942")
    nodes = "kfd"
    device_tool = ("rocminfo",)
    visibility_variables = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

    def is_sdk(self, folder: Path) -> bool:
        return super().is_sdk(folder) and system.holds(folder, "include/hip")

    def imitator_at(self, home: Path) -> str | None:
        return imitators.owner_of(home)

    def version(self, home: Path | None) -> str | None:
        return system.search(home / ".info/version", r"^(\d+(?:\.\d+)*)") if home else None

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        return [
            *toolchain.compiler,
            *("-x", "hip", f"--rocm-path={toolchain.home}", *COMPILE_FLAGS),
            *(f"--offload-arch={arch}" for arch in archs),
        ]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        newer = ("gfx950",) if release(self.version(toolchain.home)) >= (7,) else ()
        return self.device_archs() or (*self.usual_archs, *newer)

    def parse_arch(self, text: str) -> str | None:
        match = re.fullmatch(r"gfx\d{1,2}[\da-f]{2}(:(sramecc|xnack)[+-])*", text.strip().lower())
        return match[0] if match else None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        return _processor(device_arch) in map(_processor, built)

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        dev = system.path("/dev")
        if system.holds(dev, "mkfd"):  # Hygon's driver, which also makes /dev/kfd.
            return []
        if not system.holds(dev, "kfd"):  # Under WSL only the tool can tell.
            return self.read_devices(self.ask_device_tool((), timeout_s))
        nodes = system.entries("/sys/class/kfd/kfd/topology/nodes", r"\d+")
        return [device for node in nodes if (device := _read_node(node))]

    def read_devices(self, report: str) -> list[Device]:
        agent = r"^ +Name: +(gfx\w+).*\n.*\n +Marketing Name: *(.*)\n +Vendor Name: +AMD"
        found = re.findall(agent, report, re.MULTILINE)
        return [Device(name.strip() or "AMD GPU", arch) for arch, name in found]

    def recognises(self, torch: Any) -> bool:
        return getattr(torch.version, "hip", None) is not None and not imitators.behind(torch)

    def findings(self, survey: Survey) -> Iterator[Finding]:
        yield from super().findings(survey)
        theirs = survey.torch.version.hip if survey.torch else None
        if theirs and survey.version and release(theirs)[:1] != release(survey.version)[:1]:
            yield Finding(
                "error",
                "rocm-version-mismatch",
                f"ROCm is {survey.version}, and PyTorch was built with HIP {theirs}; kernels would"
                " load a second runtime, which does not know PyTorch's streams",
                "point ROCM_HOME at PyTorch's major version, or install a PyTorch for this ROCm",
            )


def _processor(arch: str) -> str:
    return arch.partition(":")[0]


def _read_node(node: Path) -> Device | None:
    """One of the driver's nodes, unless it is a CPU or another vendor's. 90010 means gfx90a."""
    properties = dict(re.findall(r"^(\w+) (\d+)$", system.read(node / "properties"), re.MULTILINE))
    target = int(properties.get("gfx_target_version", 0))
    if not target or int(properties.get("vendor_id", 0)) != _PCI_VENDOR:
        return None
    return Device("AMD GPU", f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}")
