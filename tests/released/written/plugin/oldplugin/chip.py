"""An added platform, whose compiler is the host's. It overrides every method that it can."""

import os
import shutil
from pathlib import Path

from opforge.platforms import Device, Environment, Finding, Platform, Toolchain, TorchDevice


class OldChip(Platform):
    name = "oldchip"
    sources = ("cpu.cc",)
    torch_device = "oldchip"
    dlpack_device = 12

    def toolchain(self):
        compiler = (shutil.which("c++"),)
        return Toolchain(compiler, compiler, self.home())

    def compile_command(self, toolchain, archs):
        return [*toolchain.compiler, "-std=c++17", "-fPIC"]

    def depfile_flags(self, depfile):
        return ["-MMD", "-MF", depfile]

    def link_command(self, toolchain, archs):
        return [*toolchain.host_compiler, "-shared"]

    def runtime_libraries(self, toolchain):
        return ["-lm"]

    def default_archs(self, toolchain):
        return self.device_archs()

    def parse_arch(self, text):
        return text if text.startswith("old") else None

    def runs_on(self, built, device_arch):
        return device_arch in built

    def recognises(self, torch):
        return False

    def open_torch_device(self, torch, index):
        return TorchDevice(arch="old1", stream=lambda index: 0)

    def home(self, environ=os.environ):
        return Path(__file__).parent

    def version(self, home):
        return "1.0"

    def devices(self, timeout_s=5):
        return [Device("Old Chip", "old1", "2.0")]

    def why_driver_refuses(self, toolkit):
        return None

    def environment(self, environ):
        return Environment({"OLDCHIP_MODE": "fast"}, {"PATH": [self.home()]})

    def findings(self, survey):
        return [Finding("note", "old", f"it is version {survey.version}", "keep it")]
