"""What is remembered: each prefix's finished builds, and each environment's chosen one."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.deps.recipe import Recipe
from opforge.digests import file_digest, key_of
from opforge.folders import cache_root


@dataclass(frozen=True)
class Record:
    commit: str
    options: dict[str, Any]
    files: dict[str, str]
    """The digest of each file that the build put under the prefix."""


def record_path(name: str) -> Path:
    """From the prefix."""
    return Path("share/opforge/deps", f"{name}.json")


def read_record(prefix: Path, name: str) -> Record | None:
    try:
        document = json.loads((prefix / record_path(name)).read_bytes())
        record = Record(document["commit"], document["options"], document["files"])
        inside = not any(file.startswith("/") or ".." in Path(file).parts for file in record.files)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return record if inside and isinstance(record.files, dict) else None


def digest(path: Path) -> str | None:
    """Of a file's contents or a link's target. None if it is neither."""
    try:
        if path.is_symlink():
            return f"link to {os.readlink(path)}"
        return file_digest(path)
    except OSError:
        return None


def state_folder(recipe: Recipe) -> Path:
    """Each Python environment has its own, as it has its own packages."""
    # Two projects may use one name for different libraries.
    key = key_of(sys.prefix, recipe.library)[:12]
    return cache_root() / "deps" / f"{recipe.name}-{key}"


def chosen_folder(recipe: Recipe) -> Path | None:
    try:
        return (state_folder(recipe) / "chosen").readlink()
    except OSError:
        return None


def choose(recipe: Recipe, folder: Path | None) -> None:
    """Make kernels link the build in this lib folder or, with None, the system's copy."""
    link = state_folder(recipe) / "chosen"
    if folder == chosen_folder(recipe):
        return
    if folder is None:
        link.unlink(missing_ok=True)
    else:
        new = link.with_name(f"chosen-{os.getpid()}")
        new.unlink(missing_ok=True)
        new.symlink_to(folder)
        new.replace(link)
