"""Finds and checks a kernel library that came ready built in a wheel."""

import contextlib
import ctypes
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from opforge.errors import BuildError, Error, Unavailable
from opforge.platforms import Platform
from opforge.project.manifest import MANIFEST, Library, Skip, Unreadable, digest, read_manifest
from opforge.project.model import OperatorFolder, Project
from opforge.runtime import loaded
from opforge.runtime.kernel import ABI_VERSION


def installed_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, name: str
) -> Path:
    """The wheel's library for a device, loaded along with what it links.

    Raises Unavailable if the wheel has none that can run here, and BuildError if it is damaged.
    """
    project = folder.project
    library = _listed(folder, platform, name)
    if arch and library.archs and not platform.runs_on(library.archs, arch):
        raise Unavailable(
            f"the wheel of {project.package} has code for {', '.join(library.archs)}, and the "
            f"device is {arch}; build it again with -C archs={','.join([*library.archs, arch])}"
        )
    # Before loading: the loader crashes on a file that was cut short.
    for path, expected in {library.path: library.digest, **library.bundled}.items():
        _check_digest(project, project.root / path, expected)
    try:
        if library.toolkit:
            _refuse(platform.why_driver_refuses(library.toolkit))
        if arch and library.archs and not platform.has_machine_code(library.archs, arch):
            _refuse(platform.why_driver_cannot_compile(library.toolkit, arch))
        _supply_links(library, project, platform)
    except Unavailable as reason:
        raise Unavailable(f"{folder.name} for {platform.name} cannot load: {reason}") from None
    kernel = project.root / library.path
    bundled = {Path(path).name: project.root / path for path in library.bundled}
    if bundled or library.links:
        kernel = loaded.load_linked(kernel, bundled.get, lambda: _folders(platform))
    else:
        loaded.load_alone(kernel)
    try:
        _load(kernel)
    except OSError as error:
        raise Unavailable(
            f"the {platform.name} library in the wheel of {project.package} does not load here: "
            f"{error}; supply that through LD_LIBRARY_PATH, or build the wheel on this system"
        ) from None
    return kernel


def _refuse(reason: str | None) -> None:
    if reason:
        raise Unavailable(reason)


def _listed(folder: OperatorFolder, platform: Platform, name: str) -> Library:
    project = folder.project
    manifest, wheel = project.manifest, f"the wheel of {project.package}"
    if isinstance(manifest, Unreadable):
        if manifest.newer:
            raise Unavailable(f"{wheel} is too new: {manifest.reason}; upgrade opforge")
        raise _damaged(project, project.root / MANIFEST, manifest.reason)
    assert manifest is not None
    if not manifest.covers(folder.name):
        raise Unavailable(f"{wheel} has a manifest from before {folder.name}; build it again")
    entry = manifest.entry(folder.name, platform.name, name)
    if isinstance(entry, Skip) and any(
        each.platform == platform.name for each in manifest.libraries
    ):
        raise Unavailable(f"{wheel} was built without this kernel ({entry.reason})")
    if entry is None or isinstance(entry, Skip):
        reason = f" ({entry.reason})" if entry else ""
        # The setting leaves out whatever it does not name.
        names = dict.fromkeys([platform.name, *(each.platform for each in manifest.libraries)])
        raise Unavailable(
            f"{wheel} was built without {platform.name}{reason}; "
            f"build it again with -C platforms={','.join(names)}"
        )
    if entry.abi_version != ABI_VERSION:
        raise Unavailable(
            f"{wheel} has kernel ABI version {entry.abi_version}, and this opforge has "
            f"{ABI_VERSION}; install opforge {manifest.opforge}, or build the wheel again"
        )
    return entry


def _check_digest(project: Project, path: Path, expected: str) -> None:
    try:
        found = digest(path)
    except OSError as error:
        raise _damaged(project, path, error.strerror or str(error)) from None
    if found != expected:
        raise _damaged(project, path, "its digest is not the one in the wheel's manifest")


def _damaged(project: Project, path: Path, reason: str) -> BuildError:
    if read_manifest(project.root) != project.manifest:
        return BuildError(
            f"{project.package} was installed again, or removed, after this process imported it",
            fix="start a new process",
        )
    return BuildError(
        f"the installed copy of {project.package} is damaged",
        found=f"{path}: {reason}",
        fix="pip install --force-reinstall --no-deps WHEEL, with the wheel as it was built",
    )


def _supply_links(library: Library, project: Project, platform: Platform) -> None:
    """Load what the kernel links, so that its request for each name finds that in memory."""
    if library.needs and library.links:
        from opforge import deps

        for recipe in library.needs:
            deps.preload(recipe, project.settings.sections.get("deps", {}), library.links)
    for name in library.links:
        if problem := _supply(name, platform):
            raise Unavailable(
                f"it needs {name}, which {problem}; install the runtime that holds it, and add its "
                "folder to LD_LIBRARY_PATH"
            )


def _supply(name: str, platform: Platform) -> str | None:
    """The loader's own choice comes first, since it prefers a copy that the framework loaded."""
    files = (folder / name for folder in _folders(platform) if (folder / name).is_file())
    for candidate in itertools.chain([name], map(str, files)):
        try:
            _load(candidate)
            return None
        except OSError as error:
            said = str(error)
    return "is not installed" if said.startswith(f"{name}: cannot") else f"does not load ({said})"


def _folders(platform: Platform) -> Iterator[Path]:
    with contextlib.suppress(Error):
        yield from platform.environment(os.environ).paths.get("LD_LIBRARY_PATH", ())
    # Frameworks and vendors ship their runtimes as Python packages too.
    for site in sys.path:
        if site.endswith(("site-packages", "dist-packages")):
            for pattern in ("*/lib", "*/*/lib"):
                yield from sorted(Path(site).glob(pattern))


def _load(library: str | Path) -> None:
    ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_LOCAL)
