"""A machine made of files: stand-in SDKs, device nodes and vendors' tools under one folder."""

import json
import os
import shlex
import shutil
import sys
import textwrap

from opforge import platforms
from opforge.platforms import system
from support import REPOSITORY, write

NATIVE = REPOSITORY / "tests/platforms/native"
NO_LIBRARY = "!<arch>\n"
"""An empty archive, which the linker accepts under any library's name."""


def _runtime(prefix, lanes, mask, attribute):
    return f"""
        #pragma once
        #define LANES {lanes}
        #define VENDOR(name) {prefix}##name
        using Mask = {mask};
        enum {{ {attribute} }};
        #include "{NATIVE}/wavefronts.h"
    """


# The usual home, the compiler, and the other files, for each SDK.
SDKS = {
    "rocm": (
        "opt/rocm",
        "bin/amdclang++",
        {
            ".info/version": "6.4.1-83\n",
            "share/hip/version": "HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=4\n",
            "include/hip/hip_runtime.h": "",
            "lib/libamdhip64.so": "",
        },
    ),
    "ascend": (
        "usr/local/Ascend/ascend-toolkit/latest",
        "compiler/ccec_compiler/bin/bisheng",
        {
            "runtime/version.info": "Version=8.2.RC1\nversion_dir=8.2.RC1\n",
            "include/acl/acl.h": "",
            "lib64/libascendcl.so": NO_LIBRARY,
            "lib64/libnnopbase.so": NO_LIBRARY,
            "python/site-packages/tbe.py": "",
            "opp/version.info": "",
        },
    ),
    "kunlunxin": (
        "usr/local/xpu",
        "xtdk/bin/clang++",
        {"version.txt": "5.0.21.47\n", "include/xpu/runtime.h": "", "so/libxpurt.so": NO_LIBRARY},
    ),
    "metax": (
        "opt/maca",
        "mxgpu_llvm/bin/mxcc",
        {
            "Version.txt": "Version:3.3.0.15\n",
            "include/mcr/mc_runtime.h": _runtime(
                "mc", 64, "unsigned long long", "mcDeviceAttributeMultiProcessorCount"
            ),
            "lib/libmcruntime.so": NO_LIBRARY,
        },
    ),
    "musa": (
        "usr/local/musa",
        "bin/mcc",
        {
            "version.json": '{"mcc": {"version": "9.9"}, "musa_toolkits": {"version": "4.3.0"}}',
            "include/musa_runtime.h": _runtime(
                "musa", 128, "unsigned", "musaDevAttrMultiProcessorCount"
            ),
            "lib/libmusart.so": NO_LIBRARY,
        },
    ),
}


class Machine:
    """While it lasts, platforms see this folder as the root, and PATH holds only plain tools."""

    def __init__(self, root, monkeypatch):
        self.root, self.bin, self.log = root, root / "bin", root / "compiler.log"
        self.bin.mkdir(parents=True)
        for name in ("g++", "as", "ld", "bash", "sleep", "yes", "cat"):
            (self.bin / name).symlink_to(shutil.which(name))
        monkeypatch.setattr(system, "ROOT", root)
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setenv("HOME", str(root / "home"))
        marks = ("CUDA", "NVCC", "ROC", "HIP", "ASCEND", "XPU", "KUNLUN", "XTDK", "MACA", "MUSA")
        for name in list(os.environ):
            if name.startswith((*marks, "CONDA", "MAMBA", "CXX", "LD_LIBRARY_PATH")):
                monkeypatch.delenv(name)

    def program(self, path, script):
        """A shell script. A bare name goes on PATH."""
        path = self.bin / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{textwrap.dedent(script)}\n")
        path.chmod(0o755)
        return path

    def printing(self, path, text):
        return self.program(path, f"printf %s {shlex.quote(textwrap.dedent(text).lstrip())}")

    def sdk(self, name, home=None):
        """A stand-in whose compiler records its arguments, by default in the usual place."""
        usual, compiler, files = SDKS[name]
        home = write(self.root / (home or usual), files)
        command = shlex.join([sys.executable, "-IS", str(NATIVE / "compiler.py"), str(self.log)])
        self.program(home / compiler, f'exec {command} "$@"')
        return home

    def cuda(self, version="12.8.93", home="usr/local/cuda"):
        home = write(self.root / home, {"include/cuda_runtime.h": "", "lib64/libcudart.so": ""})
        short = version.rpartition(".")[0]
        banner = f"nvcc: NVIDIA (R) Cuda compiler driver\nrelease {short}, V{version}\n"
        self.printing(home / "bin/nvcc", banner)
        return home

    def nodes(self, *names):
        write(self.root / "dev", dict.fromkeys(names, ""))

    def amd_gpus(self, *targets, vendor=0x1002):
        self.nodes("kfd")
        nodes = ["gfx_target_version 0\nvendor_id 0\n"]
        nodes += [f"simd_count 4\ngfx_target_version {n}\nvendor_id {vendor}\n" for n in targets]
        files = {f"{number}/properties": text for number, text in enumerate(nodes)}
        write(self.root / "sys/class/kfd/kfd/topology/nodes", files)

    def commands(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def found(self):
        """The platforms that see an SDK or a device."""
        others = (each for each in platforms.known().values() if each.name != "cpu")
        return [each.name for each in others if each.home() or each.devices()]
