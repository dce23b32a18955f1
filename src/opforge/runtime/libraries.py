"""Where a running program gets its kernel libraries: from a wheel, else from the builder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from opforge import platforms
from opforge.build.modes import mode_of
from opforge.errors import BuildError, Unavailable
from opforge.platforms import Platform, process
from opforge.progress import say
from opforge.project.manifest import Manifest
from opforge.project.model import LIBRARY_ROOT, OperatorFolder
from opforge.runtime import loaded
from opforge.runtime.installed import installed_library

if TYPE_CHECKING:
    from opforge.build.kernel import KernelRequest

_UNBUILT = (
    "{0} was installed without opforge's build, so it has no ready-built kernels and none of its "
    "[tool.opforge] settings; its packager should add opforge's hook for setuptools or CMake, or "
    "run opforge build --into"
)


def kernel_names(folder: OperatorFolder, platform: Platform) -> list[str]:
    """Those that were written, even if they cannot be had here: cuda_hopper, then cuda.

    Where that cannot be known, each platform has one, which declines with the reason. So the
    reference never runs without a word.
    """
    manifest = folder.project.manifest
    if manifest is None or folder.project.compiles:
        return [platform.name] if _lost_its_sources(folder) else list(folder.kernels(platform))
    if isinstance(manifest, Manifest) and manifest.covers(folder.name):
        return manifest.kernels(folder.name, platform.name)
    return [platform.name]


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, kernel: Path | str | None = None
) -> Path:
    """A library for a device of this architecture, built now if need be.

    `kernel` is one of kernel_names, or the path of a plugin's source file or finished library.
    Raises Unavailable if it cannot be had here. Raises BuildError if it is damaged, should build
    and does not, or cannot replace code that this process has loaded.
    """
    process.may_compile()  # A wrong value is refused even where nothing needs building.
    if isinstance(kernel, Path) and kernel.suffix == ".so":
        return loaded.load_linked(kernel)
    try:
        return _from_wheel(folder, platform, arch, kernel) or _build(folder, platform, arch, kernel)
    except BuildError as error:
        if folder.project.packed_without_build:
            raise BuildError(f"{error}\n{_UNBUILT.format(folder.project.package)}") from None
        raise


def why_unavailable(
    folder: OperatorFolder, platform: Platform, kernel: Path | str | None
) -> str | None:
    """What this machine lacks for find_library, found without building."""
    from opforge.build.builder import Builder

    if isinstance(kernel, Path) and kernel.suffix == ".so":
        return None
    try:
        if _from_wheel(folder, platform, None, kernel):
            return None
        request = _request(folder, platform, kernel)
        if cached := Builder().check(request):
            _preload_needs(request, cached)
    except Unavailable as reason:
        return str(reason)
    return None


def _lost_its_sources(folder: OperatorFolder) -> bool:
    """Whether it may have had some: setuptools, for one, packs only Python files."""
    known = platforms.known().values()
    return folder.project.packed_without_build and not any(map(folder.kernels, known))


def _from_wheel(
    folder: OperatorFolder, platform: Platform, arch: str | None, kernel: Path | str | None
) -> Path | None:
    """None means that it is for the builder to make."""
    project = folder.project
    if isinstance(kernel, Path):
        return None
    if _lost_its_sources(folder):
        raise Unavailable(_UNBUILT.format(project.package))
    if project.manifest is None:
        return None
    if project.compiles and mode_of(folder, platform.name) != "release":
        return None
    try:
        return installed_library(folder, platform, arch, kernel or platform.name)
    except Unavailable:
        if project.compiles:
            return None
        raise


def _request(
    folder: OperatorFolder, platform: Platform, kernel: Path | str | None
) -> "KernelRequest":
    from opforge.build.kernel import KernelRequest  # An installed wheel never pays for this.

    return KernelRequest(folder, platform, kernel, mode_of(folder, platform.name))


def _build(
    folder: OperatorFolder, platform: Platform, arch: str | None, kernel: Path | str | None
) -> Path:
    from opforge.build.builder import Builder

    request = _request(folder, platform, kernel)
    outcome = Builder(lambda title: say(f"building {title} ...")).for_device(request, arch)
    if outcome.warnings and folder.project.root != LIBRARY_ROOT:
        say(f"the compiler says:\n{outcome.warnings}")
    if outcome.status == "built":
        say(f"built {outcome}")
    if request.mode == "debug":
        say(f"{request.title(())} is a slow debug build, until you run: {request.command(())}")
    assert outcome.path is not None
    options = request.options
    if not (options.libraries or options.link_flags or options.needs):
        return outcome.path  # Its name holds its digest, so it cannot be mistaken for older code.

    def own_library(name: str) -> Path | None:
        first = next((path for path in options.library_dirs if os.path.isfile(path / name)), None)
        return first / name if first and folder.project.owns(first) else None

    _preload_needs(request, outcome.path)
    return loaded.load_linked(outcome.path, own_library)


def _preload_needs(request: "KernelRequest", library: Path) -> None:
    if not request.options.needs:
        return
    from opforge import deps
    from opforge.binaries.elf import Elf

    for name in deps.linked(request.options.needs, request.recipes):
        try:
            deps.locate(name, request.recipes)
        except Unavailable:  # A slim image has the library without its headers, as for a wheel.
            deps.preload(name, request.recipes, Elf(library).needed)
        else:
            deps.preload(name, request.recipes)
