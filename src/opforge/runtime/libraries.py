"""Where a running program gets its kernel libraries: from a wheel, else from the builder."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.errors import Unavailable
from opforge.platforms import Platform, process
from opforge.project.manifest import Manifest
from opforge.project.model import OperatorFolder
from opforge.runtime import loaded
from opforge.runtime.installed import installed_library

if TYPE_CHECKING:
    from opforge.build.recipe import Recipe, Request


def kernel_names(folder: OperatorFolder, platform: Platform) -> list[str]:
    """Those that were written, even if they cannot be had here: cuda_hopper, then cuda."""
    manifest = folder.project.manifest
    if manifest is None or folder.project.compiles:
        return list(folder.kernels(platform))
    # Where the manifest cannot be read, each platform is asked, and gives that as its reason.
    listed = not isinstance(manifest, Manifest) or manifest.entry(folder.name, platform.name)
    return [platform.name] if listed else []


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path | str | None = None
) -> Path:
    """A library for a device of this architecture, built now if need be.

    `source` is one of kernel_names, or the path of a plugin's source file or finished library.
    Raises Unavailable if it cannot be had here. Raises BuildError if it is damaged, should build
    and does not, or cannot replace code that this process has loaded.
    """
    process.may_compile()  # A wrong value is refused even where nothing needs building.
    source = _file(folder, platform, source)
    if source is not None and source.suffix == ".so":
        return loaded.load_linked(source)
    return _from_wheel(folder, platform, arch, source) or _build(folder, platform, arch, source)


def why_unavailable(
    folder: OperatorFolder, platform: Platform, source: Path | str | None
) -> str | None:
    """What this machine lacks for find_library, found without building."""
    from opforge.build.builder import Builder
    from opforge.build.recipe import Request

    source = _file(folder, platform, source)
    if source is not None and source.suffix == ".so":
        return None
    try:
        if _from_wheel(folder, platform, None, source):
            return None
        request = Request(folder, platform, source)
        if cached := Builder().check(request):
            _preload_needs(request, cached)
    except Unavailable as reason:
        return str(reason)
    return None


def _file(folder: OperatorFolder, platform: Platform, source: Path | str | None) -> Path | None:
    if isinstance(source, str):
        return None if source == platform.name else folder.kernels(platform)[source]
    return source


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
    from opforge.build.builder import Builder
    from opforge.build.recipe import Request

    request = Request(folder, platform, source)
    outcome = Builder(on_start=_announce).for_device(request, arch)
    if outcome.status == "built":
        _say(f"built {outcome.name} for {outcome.platform} in {outcome.elapsed_s:.1f} s")
    assert outcome.path is not None
    options = request.options
    if not (options.libraries or options.link_flags or options.needs):
        return outcome.path  # Its name holds its digest, so it cannot be mistaken for older code.

    def own_library(name: str) -> Path | None:
        first = next((path for path in options.library_dirs if os.path.isfile(path / name)), None)
        return first / name if first and folder.project.owns(first) else None

    _preload_needs(request, outcome.path)
    return loaded.load_linked(outcome.path, own_library)


def _preload_needs(request: "Request", library: Path) -> None:
    for name in request.options.needs:
        from opforge import deps
        from opforge.binaries.elf import Elf

        try:
            deps.locate(name, request.recipes)
        except Unavailable:  # A slim image has the library without its headers, as for a wheel.
            deps.preload(name, request.recipes, Elf(library).needed)
        else:
            deps.preload(name, request.recipes)


def _announce(recipe: "Recipe") -> None:
    archs = f" ({', '.join(recipe.archs)})" if recipe.archs else ""
    _say(f"building {recipe.name} for {recipe.platform.name}{archs} ...")


def _say(line: str) -> None:
    print(f"opforge: {line}", file=sys.stderr, flush=True)
