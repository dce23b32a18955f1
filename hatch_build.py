"""Compiles the caller into opforge's own wheel, or in place for an editable install."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CALLER = "opforge/runtime/_caller.abi3.so"


def compile_caller(source_root: Path, output: Path) -> None:
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-Wall", "-Wextra"),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        f"-I{source_root / 'opforge/include'}",
        f"-I{sysconfig.get_path('include')}",
        str(source_root / "opforge/runtime/native/module.cc"),
        *("-o", str(output)),
    ]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"error: cannot compile opforge's caller: {error}\n"
            "  needs: a C++17 compiler and Python's headers\n"
            "  try:   apt install g++ python3-dev, or name a compiler in CXX"
        ) from None


class CallerHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise SystemExit(f"error: opforge runs on Linux only, and this is {sys.platform}")
        source_root = Path(self.root, "src")
        compile_caller(source_root, source_root / CALLER)
        build_data["artifacts"].append(f"/src/{CALLER}")
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-{sysconfig.get_platform().replace('-', '_')}"
