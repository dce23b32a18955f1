"""Finding and asking external programs."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opforge.errors import Unavailable


def ask(command: Sequence[str], timeout_s: float = 10) -> str | None:
    """What a program prints, or None if it is absent, fails or hangs."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def host_compiler() -> tuple[str, ...]:
    """CXX, which may hold flags or start with ccache, else the first C++ compiler on PATH."""
    setting = os.environ.get("CXX", "").strip()
    if not setting:
        for name in ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return (os.path.abspath(path),)
        raise Unavailable("no C++ compiler is on PATH; install g++ or name one in CXX")
    try:
        words = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:
        words = [setting]
    if len(words) > 1 and Path(words[0]).name == "ccache":
        del words[0]  # The builder adds it where it helps.
    if path := shutil.which(words[0]):
        return (os.path.abspath(path), *words[1:])
    raise Unavailable(f"CXX names {words[0]!r}, which is not a program; correct or unset it")
