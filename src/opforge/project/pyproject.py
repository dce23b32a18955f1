"""Finds the pyproject.toml that has [tool.opforge]. That needs no package and no operator."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opforge.project.settings import Settings, parse_settings, read_toml


class Pyproject(NamedTuple):
    path: Path
    settings: Settings
    project_table: object


def nearest_pyproject(start: Path) -> Pyproject | None:
    """At or above a folder."""
    return first_pyproject([start, *start.parents])


def first_pyproject(folders: Iterable[Path]) -> Pyproject | None:
    for path in (folder / "pyproject.toml" for folder in folders):
        document = read_toml(path) if os.path.isfile(path) else {}
        if (table := document.get("tool", {}).get("opforge")) is not None:
            return Pyproject(path, parse_settings(table, path), document.get("project", {}))
    return None
