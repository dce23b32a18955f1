"""Whether a kernel is built to be fast, for a debugger, or for a sanitizer."""

import os
from pathlib import Path
from typing import Literal

from opforge.build.cache import unusable_cache
from opforge.digests import key_of
from opforge.folders import cache_root
from opforge.project.model import OperatorFolder

Mode = Literal["release", "debug", "sanitize"]

sanitized: str | None = None
"""The platform under test, in the process that `verify --sanitize` runs kernels in."""


def mode_of(folder: OperatorFolder, platform: str) -> Mode:
    """What a call should run."""
    if platform == sanitized:
        return "sanitize"
    return "debug" if os.path.exists(_marker(folder, platform)) else "release"


def choose_mode(folder: OperatorFolder, platform: str, mode: Mode) -> None:
    """Calls follow the last `opforge build`, in any process and through later edits."""
    if mode_of(folder, platform) == mode:
        return
    marker = _marker(folder, platform)
    try:
        if mode == "debug":
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        else:
            marker.unlink(missing_ok=True)
    except OSError as error:
        raise unusable_cache(str(error), full=False) from None


def _marker(folder: OperatorFolder, platform: str) -> Path:
    return cache_root() / "debug" / key_of(folder.path, platform)
