"""Where a running program gets its kernel libraries: from a wheel, else from the builder."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.build.manifest import Manifest
from opforge.build.project import OperatorFolder
from opforge.errors import Unavailable
from opforge.platforms import Platform
from opforge.runtime.installed import installed_library

if TYPE_CHECKING:
    from opforge.build.recipe import Recipe


def has_kernel(folder: OperatorFolder, platform: Platform) -> bool:
    """Whether one was written, even if it cannot be had here."""
    manifest = folder.project.manifest
    if manifest is None or folder.project.compiles:
        return folder.source(platform) is not None
    # Where the manifest cannot be read, each platform is asked, and gives that as its reason.
    return not isinstance(manifest, Manifest) or bool(manifest.entry(folder.name, platform.name))


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path | None = None
) -> Path:
    """A library for a device of this architecture, built now if need be.

    `source` is a plugin's source file or finished library, in place of the folder's own kernel.
    Raises Unavailable if it cannot be had here, and BuildError if it is damaged, or should build
    and does not.
    """
    if source is not None and source.suffix == ".so":
        return source
    return _from_wheel(folder, platform, arch, source) or _build(folder, platform, arch, source)


def why_unavailable(folder: OperatorFolder, platform: Platform, source: Path | None) -> str | None:
    """Why find_library would raise Unavailable, found without building."""
    from opforge.build.builder import Builder

    if source is not None and source.suffix == ".so":
        return None
    try:
        if not _from_wheel(folder, platform, None, source):
            Builder().recipe(folder, platform, source=source)
    except Unavailable as reason:
        return str(reason)
    return None


def _from_wheel(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path | None
) -> Path | None:
    """None means that it is for the builder to make."""
    if source is not None or folder.project.manifest is None:
        return None
    try:
        return installed_library(folder, platform, arch)
    except Unavailable:
        if folder.project.compiles:
            return None
        raise


def _build(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path | None
) -> Path:
    # Imported here so that an installed wheel never pays for them.
    from opforge import deps
    from opforge.build.builder import Builder
    from opforge.build.recipe import parse_archs

    declared = parse_archs(platform, folder.options(platform).archs)
    if declared and arch and not platform.runs_on(declared, arch):
        raise Unavailable(f"is set to build for {', '.join(declared)}, and the device is {arch}")
    builder = Builder(on_start=_announce)
    archs = declared or ([arch] if arch else [])
    outcome = builder.make(builder.recipe(folder, platform, archs, source))
    if outcome.status == "built":
        _say(f"built {outcome.name} for {outcome.platform} in {outcome.elapsed_s:.1f} s")
    for name in folder.options(platform).needs:
        deps.preload(name, folder.project.settings.sections.get("deps", {}))
    assert outcome.path is not None
    return outcome.path


def _announce(recipe: "Recipe") -> None:
    archs = f" ({', '.join(recipe.archs)})" if recipe.archs else ""
    _say(f"building {recipe.name} for {recipe.platform.name}{archs} ...")


def _say(line: str) -> None:
    print(f"opforge: {line}", file=sys.stderr, flush=True)
