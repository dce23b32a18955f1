"""The platforms that other packages add through an entry point."""

import os
import re
import sys
from typing import TYPE_CHECKING

from opforge.platforms.base import Platform

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "opforge.platforms"


def entry_points(group: str) -> list["EntryPoint"]:
    """A group's entry points, sorted. Usually there are none, and then importlib.metadata is not
    imported: that takes 35 ms, a tenth of a build that finds nothing changed, and this 1.5 ms."""
    if not any(_mentions(folder or ".", group.encode()) for folder in sys.path):
        return []
    from importlib import metadata

    return sorted(metadata.entry_points(group=group), key=lambda entry: entry.name)


def _mentions(folder: str, text: bytes) -> bool:
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # Only importlib can look into an archive.
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            try:
                with open(f"{folder}/{name}/entry_points.txt", "rb", buffering=0) as file:
                    if text in file.read():
                        return True
            except OSError:
                continue
    return False


def add_platforms(platforms: dict[str, Platform]) -> dict[str, str]:
    """Add every one that loads, and give the reason for each that does not."""
    reasons = {}
    for entry in entry_points(GROUP):
        try:
            if entry.name in platforms:
                raise ValueError(f"there already is a platform named {entry.name}")
            platforms[entry.name] = _load(entry)
        except (Exception, SystemExit) as error:  # One broken package must not cost the others.
            reasons[entry.name] = f"{entry.value}: {type(error).__name__}: {error}"
    return reasons


def _load(entry: "EntryPoint") -> Platform:
    loaded = entry.load()
    platform = loaded() if isinstance(loaded, type) else loaded
    if not isinstance(platform, Platform):
        raise TypeError("it is not a subclass of opforge.platforms.Platform")
    for attribute in ("name", "sources", "dlpack_device"):
        getattr(platform, attribute)
    if platform.name != entry.name or not re.fullmatch(r"[a-z][a-z0-9_]*", entry.name):
        raise ValueError(f"its name, {platform.name!r}, must be its entry point's, in lower case")
    return platform
