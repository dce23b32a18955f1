"""The host processor. Kernels choose their vector instructions at run time."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opforge.errors import Unavailable
from opforge.platforms import system
from opforge.platforms.base import COMPILE_FLAGS, Device, Finding, Platform, Sanitizer, Toolchain
from opforge.platforms.compat import Survey
from opforge.platforms.tools import QUICK_S, host_compiler, host_release, release, run

_FIRST_WITH_CXX17 = {"gcc": 7, "clang": 5}
_ASAN_OPTIONS = "log_path={log}:detect_leaks=0:alloc_dealloc_mismatch=0:redzone=256"
_C_DRIVER = re.compile(r"(.+-)?(cc|gcc|clang)(-[\d.]+)?")


class Cpu(Platform):
    name = "cpu"
    sources = ("cpu.cc",)
    dlpack_device = 1
    job_memory_bytes = 512 << 20

    def toolchain(self) -> Toolchain:
        compiler = host_compiler()
        return Toolchain(compiler, compiler)

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        return [*toolchain.compiler, *COMPILE_FLAGS, "-fno-math-errno", "-Wno-psabi"]

    def sanitizer(self, toolchain: Toolchain) -> Sanitizer:
        clang = (host_release(toolchain.compiler) or ("gcc",))[0] == "clang"
        runtime = f"libclang_rt.asan-{os.uname().machine}.so" if clang else "libasan.so"
        # Python is not C++, and the runtime must find the C++ library's functions as it starts.
        paths = [
            run([*toolchain.compiler, f"-print-file-name={name}"]).strip()
            for name in (runtime, "libstdc++.so")
        ]
        if not os.path.isfile(paths[0]):
            raise Unavailable(f"{toolchain.compiler[0]} has no {runtime}; install AddressSanitizer")
        return Sanitizer(
            flags=("-O1", "-g", "-fno-omit-frame-pointer", "-fsanitize=address"),
            link_flags=("-fsanitize=address", *["-shared-libasan"] * clang),
            variables={"LD_PRELOAD": ":".join(paths), "ASAN_OPTIONS": _ASAN_OPTIONS},
        )

    def version(self, home: Path | None) -> str | None:
        try:
            found = host_release(host_compiler())
        except Unavailable:
            return None
        return found[1] if found else None

    def devices(self, timeout_s: float = QUICK_S) -> Sequence[Device]:
        model = system.search(system.path("/proc/cpuinfo"), r"^model name\s*: (.+)")
        machine = os.uname().machine
        return [Device(f"{model}, {machine}" if model else machine)]

    def findings(self, survey: Survey) -> Iterator[Finding]:
        # With flags, such as --driver-mode=g++, it may be meant.
        program, *flags = survey.toolchain.compiler if survey.toolchain else ("",)
        if not flags and _C_DRIVER.fullmatch(name := Path(program).name):
            summary = f"CXX is {name}, a C compiler, which does not link the C++ runtime"
            yield Finding("error", "wrong-setting", summary, "name g++ or clang++ in CXX")
        if survey.toolchain and (found := host_release(survey.toolchain.compiler)):
            family, version = found
            if release(version)[0] < (first := _FIRST_WITH_CXX17[family]):
                yield Finding(
                    "error",
                    "host-compiler-too-old",
                    f"{family} {version} cannot compile C++17",
                    f"install {family} {first} or newer, and name it in CXX",
                )
