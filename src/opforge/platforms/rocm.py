"""AMD GPUs."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opforge.platforms import imitators, system
from opforge.platforms.base import COMPILE_FLAGS, Device, Toolchain
from opforge.platforms.sdk import SdkPlatform
from opforge.platforms.tools import QUICK_S, release

_PCI_VENDOR = 0x1002
_GENERIC = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9(42|50)",
    "gfx10-1-generic": "gfx101[0-3]",
    "gfx10-3-generic": "gfx103[0-6]",
    "gfx11-generic": "gfx11[05][0-3]",
    "gfx12-generic": "gfx120[01]",
}
"""The processors that each of LLVM's generic targets runs on."""


class Rocm(SdkPlatform):
    name = "rocm"
    sources = ("rocm.hip", "gpu.cu")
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

    def likely_homes(self, environ: Mapping[str, str]) -> Iterator[Path]:
        found = list(super().likely_homes(environ))
        # From 7.14 a minimal install has only versioned folders, and AMD also ships wheels.
        cores = system.entries("/opt/rocm", r"core-[\d.]+")
        cores.sort(key=lambda core: release(core.name.removeprefix("core-")), reverse=True)
        wheels = (Path(entry, "_rocm_sdk_devel").absolute() for entry in sys.path)
        yield from filter(self.is_sdk, (*found, *cores, *wheels))
        yield from found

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
        processor = "|".join([r"gfx\d{1,2}[\da-f]{2}", *_GENERIC])
        match = re.fullmatch(rf"({processor})(:(sramecc|xnack)[+-])*", text.strip().lower())
        return match[0] if match else None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        return any(_fits(target, device_arch) for target in built)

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


def _fits(target: str, device: str) -> bool:
    """A feature, as in gfx942:xnack-, matters only where both state it."""
    processor, *wanted = target.split(":")
    actual, *features = device.split(":")
    clash = any(one[:-1] == other[:-1] and one != other for one in wanted for other in features)
    return (
        not clash
        and re.fullmatch(_GENERIC.get(processor, re.escape(processor)), actual) is not None
    )


def _read_node(node: Path) -> Device | None:
    """One of the driver's nodes, unless it is a CPU or another vendor's. 90010 means gfx90a."""
    properties = dict(re.findall(r"^(\w+) (\d+)$", system.read(node / "properties"), re.MULTILINE))
    target = int(properties.get("gfx_target_version", 0))
    if not target or int(properties.get("vendor_id", 0)) != _PCI_VENDOR:
        return None
    return Device("AMD GPU", f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}")
