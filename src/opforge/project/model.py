"""Opens the project that a path or an imported package belongs to."""

import importlib.util
import os
import re
import unicodedata
from pathlib import Path

from opforge.errors import Error
from opforge.project.folders import LIBRARY_ROOT, OperatorFolder, Project, is_reserved
from opforge.project.manifest import FOLDER, Manifest, read_manifest
from opforge.project.pyproject import Pyproject, first_pyproject, nearest_pyproject
from opforge.project.settings import SECTIONS, Settings
from opforge.tables import check_table

__all__ = [
    "LIBRARY_ROOT",
    "OperatorFolder",
    "Project",
    "is_reserved",
    "open_home",
    "open_library",
    "open_package",
    "open_project",
    "package_name",
]


def package_name(text: str) -> str:
    """The import name for a distribution's or a folder's name."""
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "_", unaccented.lower()).strip("_")


def open_library() -> Project:
    return Project("opforge", LIBRARY_ROOT, Settings(), None, read_manifest(LIBRARY_ROOT))


def open_project(path: str | os.PathLike[str] | None = None) -> Project:
    """The project at or above a path, else the installed package of that name.

    Without a path: the project above the working folder, else the library.
    """
    start = Path(os.path.realpath(os.path.expanduser(path or ".")))
    if not os.path.exists(start):
        if project := _importable(os.fspath(path or "")):
            return project
        raise Error(f"there is no project at {start}", fix="check the path, or run opforge new")
    if start == LIBRARY_ROOT or (start / FOLDER).is_dir():
        return open_package(start.name, start)
    if found := nearest_pyproject(start):
        return _open(found)
    if path is None:
        return open_library()
    raise Error(
        f"{start} is not in an opforge project",
        needs="a pyproject.toml with a [tool.opforge] table, there or above",
        fix="add that table, or start a project with opforge new",
    )


def open_home(home: Path) -> Project:
    """The project whose pyproject.toml is in this very folder, as a build back end needs."""
    if found := first_pyproject([home.resolve()]):
        return _open(found)
    raise Error(f"{home / 'pyproject.toml'} has no [tool.opforge]", fix="add it")


def open_package(package: str, root: Path) -> Project:
    """The project that an imported package belongs to, in its checkout or installed."""
    root = root.resolve()
    if root == LIBRARY_ROOT:
        return open_library()
    manifest = read_manifest(root)
    for home in root.parents[:2]:
        try:
            if (found := first_pyproject([home])) and (project := _open(found)).root == root:
                return project
        except Error:
            if manifest is None:  # Otherwise it was only installed near someone's pyproject.toml.
                raise
    kept = manifest.settings if isinstance(manifest, Manifest) else {}
    settings = Settings(sections={name: kept.get(name, {}) for name in SECTIONS})
    return Project(package, root, settings, None, manifest)


def _importable(name: str) -> Project | None:
    """The project that `import name` would give, found without running it."""
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except ValueError:  # A module that was made by hand.
        return None
    for folder in (spec.submodule_search_locations if spec else None) or ():
        project = open_package(name, Path(folder))
        if project.manifest or project.home or (project.packed_without_build and project.operators):
            return project
    return None


def _open(found: Pyproject) -> Project:
    path, settings, home = found.path, found.settings, found.path.parent
    name = check_table(found.project_table, f"project in {path}").get("name", home.name)
    if not isinstance(name, str):
        raise Error(f"name under [project] in {path} must be a string", found=repr(name))
    package = settings.package or package_name(name)
    if not (package.isascii() and package.isidentifier()):
        raise Error(
            f"{package!r} cannot be a package's name",
            fix=f'set package = "myops" under [tool.opforge] in {path}',
        )
    for root in (home / "src" / package, home / package):
        if os.path.isdir(root):
            return Project(package, root.resolve(), settings, home)
    raise Error(
        f"the project at {home} has no package {package}",
        needs=f"the folder src/{package} or {package}",
        fix="create it, or name the right one with package = under [tool.opforge]",
    )
