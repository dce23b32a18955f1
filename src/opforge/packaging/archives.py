"""Writes sdists and wheels. Hatchling supplies the metadata, the choice of files and the format."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.plugin.interface import IncludedFile
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from opforge.errors import Error
from opforge.packaging.contents import kernel_sources, stage
from opforge.packaging.tags import platform_tag
from opforge.packaging.targets import Targets
from opforge.project.manifest import FOLDER
from opforge.project.model import Project
from opforge.project.settings import check_text, read_toml
from opforge.tables import check_table


class Wheel(WheelBuilder):
    def __init__(self, project: Project, targets: Targets) -> None:
        super().__init__(str(project.home), config=_configuration(project))
        self._project = project
        self._targets = targets
        self._files: list[IncludedFile] = []

    def build_standard(self, directory: str, **build_data: Any) -> str:
        project = self._project
        files = {Path(file.distribution_path): file for file in super().recurse_included_files()}
        _check_nothing_is_lost(_entry_files(project), files.values(), "wheel")
        with tempfile.TemporaryDirectory(prefix="opforge-wheel-") as staging:
            for path in stage(project, self._targets, Path(staging)):
                place = project.package / path.relative_to(staging)
                files[place] = IncludedFile(str(path), "", str(place))
            self._files = [files[place] for place in sorted(files)]
            tag = platform_tag(Path(file.path) for file in self._files)
            build_data.update(tag=f"py3-none-{tag}", pure_python=tag == "any")
            return super().build_standard(directory, **build_data)

    def recurse_included_files(self) -> Iterable[IncludedFile]:
        return self._files


class Sdist(SdistBuilder):
    def __init__(self, project: Project) -> None:
        super().__init__(str(project.home), config=_configuration(project))
        self._project = project

    def recurse_included_files(self) -> Iterable[IncludedFile]:
        files = list(super().recurse_included_files())
        kernels = filter(self._project.owns, kernel_sources(self._project))
        _check_nothing_is_lost([*_entry_files(self._project), *kernels], files, "sdist")
        return files


def _configuration(project: Project) -> dict[str, Any]:
    """pyproject.toml, with what we know added to whatever it says under [tool.hatch]."""
    home = project.home
    assert home is not None
    document = read_toml(home / "pyproject.toml")
    check_text(document, home / "pyproject.toml")

    def table(*keys: str) -> dict[str, Any]:
        """The one under [tool.hatch], which is added if need be."""
        parent = table(*keys[:-1]) if keys else document["tool"]
        name = ["tool", "hatch", *keys]
        return check_table(parent.setdefault(name[-1], {}), f"[{'.'.join(name)}]")

    table("metadata").setdefault("allow-direct-references", True)
    build = table("build")
    wheel, sdist = table("build", "targets", "wheel"), table("build", "targets", "sdist")

    package = Path("src" if (home / "src" / project.package).is_dir() else "", project.package)
    wheel["packages"] = list(dict.fromkeys([str(package), *_setting(build, wheel, "packages")]))
    wheel.setdefault("dev-mode-dirs", sorted({str(Path(p).parent) for p in wheel["packages"]}))
    # A copy of an earlier build's output must never pass for this one's.
    stale = f"/{package}/{FOLDER}"
    wheel["exclude"] = [*_setting(build, wheel, "exclude"), stale]
    environments = [f"/{path.parent.name}" for path in sorted(home.glob("*/pyvenv.cfg"))]
    leftovers = [stale, "/build", "*.whl", *environments]
    sdist["exclude"] = [*leftovers, *_setting(build, sdist, "exclude")]
    return document


def _setting(build: dict[str, Any], target: dict[str, Any], key: str) -> list[str]:
    value = target.get(key, build.get(key, []))
    if not isinstance(value, list):
        raise Error(f"{key} under [tool.hatch.build] is not a list", found=repr(value))
    return value


def _entry_files(project: Project) -> list[Path]:
    if not (init := project.root / "__init__.py").is_file():
        raise Error(
            f"{init} is missing, so importing {project.package} would give no operators",
            fix="create it with these lines:\nimport opforge\nopforge.export(__name__)",
        )
    return [init, *(folder.path / "op.py" for folder in project.operators.values())]


def _check_nothing_is_lost(wanted: list[Path], files: Iterable[IncludedFile], kind: str) -> None:
    """Otherwise a pattern such as `build/` or `core` would drop an operator without a word."""
    packed = {Path(file.path).resolve() for file in files}
    for path in wanted:
        if path.resolve() not in packed:
            raise Error(
                f"{path} would be left out of the {kind}",
                fix="remove the pattern that matches it from .gitignore or [tool.hatch.build]",
            )
