"""Compiles the caller for opforge's own wheel, or in place for an editable install.

With OPFORGE_WHEEL_PLATFORMS set, the wheel also holds the library's kernels for those platforms.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CALLER = "opforge/runtime/_caller.abi3.so"


def use_sources(source_root: Path) -> None:
    """Have `import opforge` give the one being built."""
    sys.path.insert(0, str(source_root))
    sys.dont_write_bytecode = True


def compile_caller(source_root: Path, output: Path) -> None:
    """Writes by rename, so that a process which has the old file loaded runs on."""
    partial = output.with_name(f"partial-{os.getpid()}.so")
    # One translation unit, since they share most of their headers.
    front_ends = sorted(source_root.glob("opforge/frameworks/*/native/*.cc"))
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-plt"),
        *("-Wall", "-Wextra"),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *("-Iopforge/include", f"-I{sysconfig.get_path('include')}"),
        *(f"-include{path.relative_to(source_root)}" for path in front_ends),
        *("opforge/runtime/native/module.cc", "-o", str(partial)),
    ]
    use_sources(source_root)
    from opforge.platforms.process import started

    try:
        with started(command, cwd=source_root) as compiler:
            if status := compiler.wait():
                raise subprocess.CalledProcessError(status, command)
        partial.replace(output)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"error: cannot compile opforge's caller: {error}\n"
            "  needs: a C++17 compiler and Python's headers\n"
            "  try:   apt install g++ python3-dev, or name a compiler in CXX"
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def complete_wheel(source_root: Path, staging: Path) -> str:
    """Add any kernels asked for, using the opforge being built. Gives the platform tag."""
    use_sources(source_root)
    from opforge.errors import Error
    from opforge.packaging.contents import stage
    from opforge.packaging.tags import platform_tag
    from opforge.packaging.targets import read_targets
    from opforge.project.model import open_library

    try:
        if (targets := read_targets()).platforms:
            stage(open_library(), targets, staging / "opforge/ops")
        return platform_tag(staging.rglob("*.so"))
    except Error as error:
        raise SystemExit(f"error: {error}") from None


class CallerHook(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        """What complete_wheel imports."""
        declared: list[str] = self.metadata.core.dependencies
        needed = ("filelock", "packaging", "pyelftools", "tomli")
        return [each for each in declared if each.startswith(needed)]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise SystemExit(f"error: opforge runs on Linux only, and this is {sys.platform}")
        source_root = Path(self.root, "src")
        if version == "editable":
            compile_caller(source_root, source_root / CALLER)
            return
        # Removed when the build's process ends. A wheel's build writes nothing in the source tree.
        self._staging = tempfile.TemporaryDirectory(prefix="opforge-wheel-")
        staging = Path(self._staging.name)
        (staging / CALLER).parent.mkdir(parents=True)
        compile_caller(source_root, staging / CALLER)
        tag = complete_wheel(source_root, staging)
        for path in sorted(staging.rglob("*")):
            if path.is_file():
                build_data["force_include"][str(path)] = str(path.relative_to(staging))
        build_data.update(pure_python=False, tag=f"cp310-abi3-{tag}")
