"""Finds the copy of a native library that a kernel should link."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.errors import Error


@dataclass(frozen=True)
class Dependency:
    library: Path
    include: tuple[Path, ...]


def locate(name: str, project_recipes: Mapping[str, Any]) -> Dependency:
    """The chosen copy, or Unavailable with the reason."""
    raise Error(f"there is no recipe for {name!r}")
