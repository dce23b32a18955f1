"""The host processor. Kernels choose their vector instructions at run time."""

from collections.abc import Sequence
from typing import Any

from opforge.platforms.base import COMPILE_FLAGS, Platform, Toolchain, TorchDevice
from opforge.platforms.tools import host_compiler


class Cpu(Platform):
    name = "cpu"
    sources = ("cpu.cc",)
    torch_device = "cpu"
    dlpack_device = 1
    job_memory_bytes = 512 << 20

    def toolchain(self) -> Toolchain:
        compiler = host_compiler()
        return Toolchain(compiler, compiler)

    def compile_command(self, toolchain: Toolchain, archs: Sequence[str]) -> list[str]:
        return [*toolchain.compiler, *COMPILE_FLAGS, "-fno-math-errno", "-Wno-psabi"]

    def open_torch_device(self, torch: Any, index: int) -> TorchDevice:
        return TorchDevice(
            empty_strided=getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
        )
