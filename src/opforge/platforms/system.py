"""Reads the machine: its fixed paths, device nodes and version files."""

import os
import re
from pathlib import Path

ROOT = Path("/")
"""Where fixed paths such as /dev and /opt start."""


def path(fixed: str) -> Path:
    return Path(os.path.expanduser(fixed)) if fixed.startswith("~") else ROOT / fixed.lstrip("/")


def read(file: Path) -> str:
    """The start of a text file, or nothing if it cannot be read."""
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            return opened.read(1 << 16)
    except OSError:
        return ""


def search(file: Path, pattern: str) -> str | None:
    """The first group of the pattern's first match in a file."""
    match = re.search(pattern, read(file), re.MULTILINE)
    return match[1].strip() if match else None


def entries(fixed: str, pattern: str) -> list[Path]:
    """What a folder holds under matching names, with 2 before 10."""
    try:
        names = [name for name in os.listdir(path(fixed)) if re.fullmatch(pattern, name)]
    except OSError:
        return []
    return [path(fixed) / name for name in sorted(names, key=lambda name: (len(name), name))]


def holds(folder: Path, *names: str) -> bool:
    """Whether any of the names is in the folder. One that we may not enter holds nothing."""
    return any(os.path.exists(f"{folder}/{name}") for name in names)


def folders(home: Path, *names: str) -> list[Path]:
    return [home / name for name in names if os.path.isdir(home / name)]
