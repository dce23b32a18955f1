"""Finds a project's settings for the commands that need none of its operators."""

import os
from pathlib import Path

from opforge.project.settings import Settings, parse_settings, read_toml


def nearest_settings(start: Path) -> tuple[Path, Settings] | None:
    """The first pyproject.toml at or above a folder that has [tool.opforge], and that table."""
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        table = read_toml(path).get("tool", {}).get("opforge") if os.path.isfile(path) else None
        if table is not None:
            return path, parse_settings(table, path)
    return None
