"""The build back end (PEP 517 and PEP 660): build-backend = "opforge.packaging.backend"."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opforge.errors import Error
from opforge.packaging.archives import Sdist, Wheel
from opforge.packaging.targets import ConfigSettings, Targets, read_targets
from opforge.progress import say
from opforge.project.model import Project, open_project


def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    with _project() as project:
        wheel = Wheel(project, read_targets(config_settings))
        _warn_of_a_bare_name(wheel.metadata.core.dependencies)
        return Path(next(wheel.build(directory=wheel_directory, versions=["standard"]))).name


def build_editable(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    """Compiles nothing: each kernel is built on first use, and again after an edit."""
    with _project() as project:
        wheel = Wheel(project, Targets())
        return Path(next(wheel.build(directory=wheel_directory, versions=["editable"]))).name


def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    with _project() as project:
        sdist = Sdist(project)
        return Path(next(sdist.build(directory=sdist_directory, versions=["standard"]))).name


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings = None
) -> str:
    """Without this, an installer would compile everything just to learn the dependencies."""
    with _project() as project:
        wheel = Wheel(project, Targets())
        text = wheel.config.core_metadata_constructor(wheel.metadata)
        folder = Path(metadata_directory, f"{wheel.artifact_project_id}.dist-info")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "METADATA").write_text(text, encoding="utf-8")
        return folder.name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


@contextlib.contextmanager
def _project() -> Iterator[Project]:
    """The project in the working folder. An expected failure ends with a message, not a trace."""
    try:
        if sys.platform != "linux":
            raise Error(f"opforge runs on Linux only, and this is {sys.platform}")
        project = open_project(".")
        if project.home != Path.cwd().resolve():
            raise Error(f"{Path.cwd() / 'pyproject.toml'} has no [tool.opforge]", fix="add it")
        yield project
    except UnicodeDecodeError as error:  # Hatchling does not say which file it was reading.
        problem = Error(
            "a file that the build reads is not UTF-8",
            found=f"{error.reason} in {error.object[max(error.start - 30, 0) : error.end + 30]!r}",
            fix="save .gitignore, the readme and the licence as UTF-8",
        )
        raise SystemExit(f"error: {problem}") from None
    except (Error, OSError, TypeError, ValueError) as error:  # Hatchling raises the built-in ones.
        raise SystemExit(f"error: {error}") from None


def _warn_of_a_bare_name(dependencies: list[str]) -> None:
    for requirement in map(Requirement, dependencies):
        if canonicalize_name(requirement.name) == "opforge" and not requirement.url:
            say(
                "warning: this wheel depends on opforge by name alone, so an installer may fetch a "
                'stranger\'s package from PyPI; write "opforge @ URL", or leave it out'
            )
