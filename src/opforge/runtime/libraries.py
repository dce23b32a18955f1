"""Where a running program gets its kernel libraries."""

import sys
from pathlib import Path

from opforge.build.builder import Builder
from opforge.build.project import OperatorFolder
from opforge.build.recipe import Recipe, parse_archs
from opforge.errors import Unavailable
from opforge.platforms import Platform


def has_kernel(folder: OperatorFolder, platform: Platform) -> bool:
    return folder.source(platform) is not None


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path | None = None
) -> Path:
    """A library for a device of this architecture, built now if need be.

    Raises Unavailable if it cannot be had here, and BuildError if it should build and does not.
    """
    declared = parse_archs(platform, folder.options(platform).archs)
    if declared and arch and not platform.runs_on(declared, arch):
        raise Unavailable(f"is set to build for {', '.join(declared)}, and the device is {arch}")
    builder = Builder(on_start=_announce)
    archs = declared or ([arch] if arch else [])
    outcome = builder.make(builder.recipe(folder, platform, archs, source))
    if outcome.status == "built":
        _say(f"built {outcome.name} for {outcome.platform} in {outcome.elapsed_s:.1f} s")
    assert outcome.path is not None
    return outcome.path


def why_unavailable(folder: OperatorFolder, platform: Platform, source: Path | None) -> str | None:
    """Why find_library would raise Unavailable, found without building."""
    try:
        Builder().recipe(folder, platform, source=source)
    except Unavailable as reason:
        return str(reason)
    return None


def _announce(recipe: Recipe) -> None:
    archs = f" ({', '.join(recipe.archs)})" if recipe.archs else ""
    _say(f"building {recipe.name} for {recipe.platform.name}{archs} ...")


def _say(line: str) -> None:
    print(f"opforge: {line}", file=sys.stderr, flush=True)
