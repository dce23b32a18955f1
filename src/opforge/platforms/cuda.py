"""NVIDIA GPUs."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opforge.errors import Unavailable
from opforge.platforms import imitators, system
from opforge.platforms.base import Device, Finding, Sanitizer, Toolchain
from opforge.platforms.compat import Survey
from opforge.platforms.sdk import SdkPlatform
from opforge.platforms.tools import QUICK_S, ToolFailure, banner, host_release, release

_ARCH = r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)"
_TAKES_VALUE = ("-D", "-U", "-I", "-isystem", "-include")
_LANGUAGE = re.compile("|".join([*_TAKES_VALUE, "--?std="]))
_DEBIAN_CICC = "lib/nvidia-cuda-toolkit/bin/cicc"
_NO_DRIVER = "libcuda.so.1 is not installed; install NVIDIA's driver"
_CSV = "--format=csv,noheader"
_INCLUDE = ("include", f"targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux/include")

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
"""Any driver from this one on runs every toolkit of the major release."""
_FIRST_TOOLKIT = {
    86: (11, 1),
    89: (11, 8),
    90: (11, 8),
    100: (12, 8),
    103: (12, 9),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}
_BLACKWELL = ("sm_100", *["sm_110"] * (os.uname().machine == "aarch64"), "sm_120")
"""One for each major version. sm_110 is Jetson Thor."""
_LAST_GCC = {(11, 0): 9, (11, 3): 10, (11, 8): 11, (12, 3): 12, (12, 6): 13, (12, 9): 14}
"""Up to each toolkit. Used only where the toolkit's own check cannot be read."""


class Cuda(SdkPlatform):
    name = "cuda"
    sources = ("cuda.cu", "gpu.cu")
    dlpack_device = 2
    compiler_variables = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    compiler_parts = (
        *(f"bin/{name}" for name in ("cudafe++", "ptxas", "fatbinary", "nvlink")),
        *("nvvm/bin/cicc", _DEBIAN_CICC),
    )
    debug_flags = ("-O0", "-g", "-G")
    sdk = "CUDA toolkit"
    home_variables = ("CUDA_HOME", "CUDA_PATH")
    usual_homes = ("/usr/local/cuda", "/opt/cuda")
    compilers = ("bin/nvcc",)
    library_folders = ("lib64", "lib")
    # The static runtime needs only the driver, whichever CUDA the framework brings.
    libraries = ("cudart_static", "dl", "rt", "pthread")
    usual_archs = ("sm_80", "sm_90")
    nodes = r"nvidia\d+"
    device_tool = ("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", _CSV)
    device_tool_folders = ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib")
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)

    def likely_homes(self, environ: Mapping[str, str]) -> Iterator[Path]:
        yield from filter(self.is_sdk, super().likely_homes(environ))
        yield from filter(
            self.is_sdk, (Path(entry, "nvidia/cu13").absolute() for entry in sys.path)
        )

    def is_sdk(self, folder: Path) -> bool:
        headers = (f"{include}/cuda_runtime.h" for include in _INCLUDE)
        return super().is_sdk(folder) and system.holds(folder, *headers)

    def imitator_at(self, home: Path) -> str | None:
        if system.holds(home, "nvvm/bin/cicc") and system.holds(home, "bin/nvcc.profile"):
            return None
        if owner := imitators.owner_of(home):
            return owner
        if system.holds(home, _DEBIAN_CICC) or not system.holds(home, "bin/nvcc"):
            return None
        with contextlib.suppress(ToolFailure):  # A broken nvcc is reported as that.
            said = banner([str(home / "bin/nvcc")]).lower()
            if "clang" in said or (said.strip() and not re.search("nvidia|cuda comp", said)):
                return "another vendor's imitation of CUDA"
        return None

    def version(self, home: Path | None) -> str | None:
        if home is None or not system.holds(home, "bin/nvcc"):
            return None
        said = banner([str(home / "bin/nvcc")])
        match = re.search(r"\bV(\d+\.\d+\.\d+)", said) or re.search(r"release (\d+\.\d+)", said)
        return match[1] if match else None

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        numbers = sorted((arch.removeprefix("sm_") for arch in archs), key=_age)
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        # PTX for the newest lets the driver compile for GPUs that do not exist yet.
        targets.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")
        host, *host_flags = toolchain.host_compiler
        return [
            *toolchain.compiler,
            *("-ccbin", host, "-std=c++17", "-O3", "--expt-relaxed-constexpr"),
            # Otherwise symbols hold nvcc's process id and a hash of the scratch folder's path.
            "--objdir-as-tempdir",
            *(f"-X{tool}=--orig_src_path_name=kernel" for tool in ("cudafe", "cicc")),
            *(f"-Xcompiler={flag}" for flag in ("-fPIC", "-fvisibility=hidden", *host_flags)),
            *targets,
        ]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        if here := self.device_archs():
            return here
        version = release(self.version(toolchain.home))
        newer = (arch for arch in _BLACKWELL if version >= _FIRST_TOOLKIT[_capability(arch)])
        return (*self.usual_archs, *newer)

    def why_cannot_target(self, toolchain: Toolchain, archs: Sequence[str]) -> str | None:
        if "sm_90a" in archs and (11,) <= release(version := self.version(toolchain.home)) < (12,):
            return f"sm_90a needs CUDA 12, and nvcc is {version}; point CUDA_HOME at a newer one"
        return None

    def editor_command(
        self, toolchain: Toolchain, archs: Sequence[str], source: Path, flags: Sequence[str]
    ) -> list[str]:
        """clangd knows none of nvcc's own flags, so only those of the language are kept."""
        pairs = zip(["", *flags], flags, strict=False)
        kept = [flag for before, flag in pairs if _LANGUAGE.match(flag) or before in _TAKES_VALUE]
        cuda = [f"--cuda-path={toolchain.home}", f"--cuda-gpu-arch={max(archs, key=_age)}"]
        cuda += ["-xcuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
        folders = system.folders(toolchain.home or Path(), "include", "include/cccl")
        return [
            *toolchain.host_compiler,
            *(cuda if source.suffix == ".cu" else ()),
            *("-std=c++17", *kept, *(f"-isystem{folder}" for folder in folders)),
        ]

    def sanitizer(self, toolchain: Toolchain) -> Sanitizer:
        folders = os.pathsep.join([f"{toolchain.home}/bin", *os.get_exec_path()])
        if (tool := shutil.which("compute-sanitizer", path=folders)) is None:
            raise Unavailable(f"compute-sanitizer is neither in {toolchain.home}/bin nor on PATH")
        # Frameworks probe with calls that fail, which is no kernel's fault.
        options = ("--report-api-errors=no", "--padding=256", "--show-backtrace=device")
        report = ("--target-processes=application-only", "--print-limit=1", "--log-file={log}")
        # It connects at the first CUDA call. If it gave up waiting for that, both sides would hang.
        return Sanitizer(("-lineinfo",), launcher=(tool, "--launch-timeout=0", *options, *report))

    def parse_arch(self, text: str) -> str | None:
        # 9.0+PTX asks for what the newest gets anyway.
        match = re.fullmatch(_ARCH, text.strip().lower().removesuffix("+ptx"))
        return f"sm_{''.join(match.groups())}" if match else None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        newest = max(built, key=_age)
        by_ptx = newest[-1].isdigit() and _capability(newest) < _capability(device_arch)
        return by_ptx or self.has_machine_code(built, device_arch)

    def has_machine_code(self, built: Sequence[str], device_arch: str) -> bool:
        device = _capability(device_arch)
        return any(
            target == device
            or (not arch.endswith("a") and target < device and target // 10 == device // 10)
            for arch, target in zip(built, map(_capability, built), strict=True)
        )

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        try:
            return super().devices(timeout_s)
        except ToolFailure as failure:
            if "compute_cap" not in str(failure):  # Older drivers do not know that field.
                raise
        query = ["--query-gpu=name,driver_version", _CSV]
        return self.read_devices(self.ask_device_tool(query, timeout_s))

    def read_devices(self, report: str) -> list[Device]:
        devices = []
        for line in report.splitlines():
            name, *others = fields = [field.strip() for field in line.split(",")]
            arch = next(filter(None, map(self.parse_arch, fields)), None)
            driver = next((f for f in others if re.fullmatch(r"\d{3,}(\.\d+)+", f)), None)
            if arch or driver:
                devices.append(Device(name, arch, driver))
        return devices

    def why_driver_refuses(self, toolkit: str) -> str | None:
        if (driver := _drivers_cuda()) is None:
            return _NO_DRIVER
        major = driver[0]
        if (major,) >= release(toolkit)[:1]:
            return None
        return (
            f"it was built with CUDA {toolkit}, and the driver runs up to CUDA {major}; "
            f"upgrade the driver, or build with a CUDA {major} toolkit"
        )

    def why_driver_cannot_compile(self, toolkit: str | None, device_arch: str) -> str | None:
        # The promise that any minor version runs on any driver of its major leaves out PTX.
        if (driver := _drivers_cuda()) is None:
            return _NO_DRIVER
        if toolkit and driver >= release(toolkit)[:2]:
            return None
        return (
            f"it has only PTX for {device_arch}, from CUDA {toolkit or 'of an unknown version'}, "
            f"and the driver compiles up to CUDA {driver[0]}.{driver[1]}; "
            f"upgrade the driver, or build for {device_arch}"
        )

    def findings(self, survey: Survey) -> Iterator[Finding]:
        yield from super().findings(survey)
        if survey.version and survey.toolchain:
            yield from _against_host_compiler(survey.version, survey.toolchain)
            yield from _against_devices(survey.version, survey.devices)
        yield from self.against_driver("nvcc", survey.version, survey.devices)

    def against_driver(
        self, user: str, version: str | None, devices: Sequence[Device]
    ) -> Iterator[Finding]:
        """An error if the devices' driver is too old for something made with this CUDA."""
        driver = next((device.driver for device in devices if device.driver), None)
        major = release(version)[0] if release(version) else 0
        first = _FIRST_DRIVER.get(major, 0)
        if driver and release(driver)[0] < first and self._driver_runs() < major:
            summary = f"the driver, {driver}, is too old for {user} {version}"
            fix = f"install driver {first} or newer, or use a CUDA older than {major}"
            yield Finding("error", "driver-too-old", summary, fix)

    def _driver_runs(self) -> int:
        """The newest major release, which a forward-compatibility package raises."""
        with contextlib.suppress(ToolFailure):
            if match := re.search(r"CUDA Version: *(\d+)", self.ask_device_tool(())):
                return int(match[1])
        return 0


def _drivers_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver knows."""
    import ctypes

    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _capability(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def _age(arch: str) -> tuple[int, bool]:
    """sm_90 counts as newer than sm_90a, since only its PTX runs on later GPUs."""
    return _capability(arch), arch[-1].isdigit()


def _against_host_compiler(version: str, toolchain: Toolchain) -> Iterator[Finding]:
    flags = " ".join(os.environ.get(name, "") for name in Cuda.compiler_variables)
    found = host_release(toolchain.host_compiler)
    if found is None or "-allow-unsupported-compiler" in flags:
        return
    family, theirs = found
    assert toolchain.home is not None
    last = _last_accepted(family, toolchain.home, version)
    if last is not None and release(theirs)[0] > last:
        program = f"{'g++' if family == 'gcc' else 'clang++'}-{last}"
        yield Finding(
            "error",
            "host-compiler-too-new",
            f"nvcc {version} rejects {family} {theirs}: the newest that it accepts is {last}",
            f"install {program} and set CXX={program}, or use a newer CUDA toolkit",
        )


def _last_accepted(family: str, home: Path, version: str) -> int | None:
    check = "".join(system.read(home / include / "crt/host_config.h") for include in _INCLUDE)
    if family == "clang":
        match = re.search(r"clang version must be less than (\d+)", check)
        return int(match[1]) - 1 if match else None
    if match := re.search(r"^#if __GNUC__ > (\d+)", check, re.MULTILINE):
        return int(match[1])
    return next((gcc for last, gcc in _LAST_GCC.items() if release(version)[:2] <= last), None)


def _against_devices(version: str, devices: Sequence[Device]) -> Iterator[Finding]:
    for arch in sorted({device.arch for device in devices if device.arch}):
        first = _FIRST_TOOLKIT.get(_capability(arch), (0, 0))
        if release(version) < first:
            needed = f"CUDA {first[0]}.{first[1]} or newer"
        elif release(version) >= (13,) and _capability(arch) < 75:
            needed = "CUDA 12"
        else:
            continue
        summary = f"nvcc {version} cannot build for the {arch} device here"
        yield Finding("error", "unsupported-gpu-arch", summary, f"point CUDA_HOME at {needed}")
