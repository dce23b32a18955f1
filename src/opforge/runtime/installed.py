"""Finds and checks a kernel library that came ready built in a wheel."""

import ctypes
import os
from pathlib import Path

from opforge.errors import BuildError, Unavailable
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
        if library.links:
            from opforge import deps  # Most kernels link nothing, and do not pay for the import.

            recipes = project.settings.sections.get("deps", {})
            deps.supply(library.links, library.needs, recipes, platform)
    except Unavailable as reason:
        raise Unavailable(f"{folder.name} for {platform.name} cannot load: {reason}") from None
    kernel = project.root / library.path
    bundled = {Path(path).name: project.root / path for path in library.bundled}
    if bundled or library.links:
        from opforge.deps.load import runtime_folders

        kernel = loaded.load_linked(kernel, bundled.get, lambda: runtime_folders(platform))
    else:
        loaded.load_alone(kernel)
    try:
        ctypes.CDLL(str(kernel), os.RTLD_NOW | os.RTLD_LOCAL)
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
