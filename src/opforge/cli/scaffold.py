"""Makes a new project from the templates."""

import keyword
import sys
from collections.abc import Sequence
from pathlib import Path

from opforge import platforms
from opforge.errors import Error
from opforge.packaging.origin import with_origin
from opforge.packaging.stubs import write_stub
from opforge.project.model import open_project, package_name

TEMPLATES = Path(__file__).parent / "templates"
_TAKEN = {*sys.stdlib_module_names, "opforge", "torch", "triton", "mindspore", "numpy", "aten"}


def create_project(directory: Path, platform_names: Sequence[str] = ()) -> str:
    """Gives the package's name. Never overwrites a file.

    Each named platform adds the template of its name, where it needs a source of its own.
    """
    package = _package_for(directory)
    files = _render(TEMPLATES / "project", package)
    files[Path("pyproject.toml")] = with_origin(files[Path("pyproject.toml")])
    for platform in map(platforms.get, platform_names):
        files |= _render(TEMPLATES / platform.name, package)
        if not any(path.name in platform.sources for path in files):
            raise Error(
                f"there is no kernel skeleton for {platform.name}",
                fix=f"leave out --platform, then write {platform.sources[0]} beside op.py",
            )
    try:
        present = [path for path in directory.glob("*") if not path.name.startswith(".")]
        if present or any((directory / name).exists() for name in files):
            raise Error(f"{directory} is not empty", fix="choose a new or empty folder")
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot create {directory}: {error.strerror}") from None
    project = open_project(directory)
    write_stub(project, project.root)
    return package


def _package_for(directory: Path) -> str:
    package = package_name(directory.resolve().name)
    if not package.isidentifier():
        package = f"ops_{package}".rstrip("_")
    if keyword.iskeyword(package) or package in _TAKEN:
        package += "_ops"
    return package


def _render(template: Path, package: str) -> dict[Path, str]:
    """A template's files by their new paths. A .in suffix keeps tools here away from a file."""
    files = {}
    for path in sorted(template.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            parts = [
                package if part == "package" else part for part in path.relative_to(template).parts
            ]
            parts[-1] = parts[-1].removesuffix(".in")
            files[Path(*parts)] = path.read_text(encoding="utf-8").replace("PACKAGE", package)
    return files
