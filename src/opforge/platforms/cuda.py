"""NVIDIA GPUs."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge.errors import Unavailable
from opforge.platforms.base import Platform, Toolchain, TorchDevice
from opforge.platforms.tools import ask, host_compiler

_ARCH = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)")


class Cuda(Platform):
    name = "cuda"
    sources = ("cuda.cu", "gpu.cu")
    torch_device = "cuda"
    dlpack_device = 2
    compiler_variables = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")

    def toolchain(self) -> Toolchain:
        home = _home()
        return Toolchain((str(home / "bin/nvcc"),), host_compiler(), home)

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        numbers = sorted((arch.removeprefix("sm_") for arch in archs), key=_capability)
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        # PTX for the newest lets the driver compile for GPUs that do not exist yet.
        targets.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")
        host, *host_flags = toolchain.host_compiler
        return [
            *toolchain.compiler,
            *("-ccbin", host, "-std=c++17", "-O3", "--expt-relaxed-constexpr"),
            *(f"-Xcompiler={flag}" for flag in ("-fPIC", "-fvisibility=hidden", *host_flags)),
            *targets,
        ]

    def runtime_libraries(self, toolchain: Toolchain) -> list[str]:
        # The static runtime needs only the driver, whichever CUDA the framework brings.
        assert toolchain.home is not None
        folders = [toolchain.home / name for name in ("lib64", "lib")]
        search = [f"-L{folder}" for folder in folders if folder.is_dir()]
        return [*search, "-lcudart_static", "-ldl", "-lrt", "-lpthread"]

    def default_archs(self, toolchain: Toolchain) -> tuple[str, ...]:
        report = ask(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]) or ""
        found = {arch for line in report.split() if (arch := self.parse_arch(line))}
        return tuple(sorted(found)) or ("sm_80", "sm_90")

    def parse_arch(self, text: str) -> str | None:
        match = _ARCH.fullmatch(text.strip().lower())
        return f"sm_{''.join(match.groups())}" if match else None

    def runs_on(self, built: Sequence[str], device_arch: str) -> bool:
        device = _capability(device_arch)
        for arch in built:
            target = _capability(arch)
            if target == device or (
                not arch.endswith("a") and target < device and target // 10 == device // 10
            ):
                return True
        newest = max(built, key=_capability)
        return newest[-1].isdigit() and _capability(newest) < device

    def drives(self, torch: Any) -> bool:
        return torch.version.cuda is not None

    def open_torch_device(self, torch: Any, index: int) -> TorchDevice:
        major, minor = torch.cuda.get_device_capability(index)
        return TorchDevice(
            arch=f"sm_{major}{minor}",
            stream=torch._C._cuda_getCurrentRawStream,
            capturing=torch._C._cuda_isCurrentStreamCapturing,
            current_index=torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None,
            empty_strided=getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None),
        )


def _capability(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def _home() -> Path:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if setting := os.environ.get(variable):
            if not Path(setting, "bin/nvcc").is_file():
                raise Unavailable(f"{variable} is {setting}, which has no bin/nvcc")
            return Path(setting).absolute()
    on_path = shutil.which("nvcc")
    homes = [Path(on_path).resolve().parents[1]] if on_path else []
    for home in (*homes, Path("/usr/local/cuda")):
        if (home / "bin/nvcc").is_file() and (home / "include/cuda_runtime.h").is_file():
            return home
    raise Unavailable("no nvcc was found; install the CUDA toolkit or set CUDA_HOME")
