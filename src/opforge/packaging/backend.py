"""The build back end (PEP 517 and PEP 660): build-backend = "opforge.packaging.backend"."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opforge.errors import Error
from opforge.packaging.archives import Sdist, Wheel
from opforge.packaging.targets import ConfigSettings, Targets, read_targets
from opforge.progress import say
from opforge.project.model import Project, open_home
from opforge.project.settings import read_toml

_EXTENSIONS = re.compile(
    rb"^[^#\n]*\b(ext_modules|rust_extensions|cffi_modules)\b(?!['\"]? *[=:] *\[ *\])", re.MULTILINE
)


def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    with _project() as project:
        _refuse_to_drop_extensions()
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
        _refuse_to_drop_extensions()
        wheel = Wheel(project, Targets())
        return Path(next(wheel.build(directory=wheel_directory, versions=["editable"]))).name


def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    with _project() as project:
        sdist = Sdist(project)
        return Path(next(sdist.build(directory=sdist_directory, versions=["standard"]))).name


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    """What the project's own Hatch hooks need."""
    with _project() as project:
        return list(Wheel(project, Targets()).config.dependencies)


def get_requires_for_build_sdist(config_settings: ConfigSettings = None) -> list[str]:
    with _project() as project:
        return list(Sdist(project).config.dependencies)


get_requires_for_build_editable = get_requires_for_build_wheel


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
        yield open_home(Path.cwd())
    except UnicodeDecodeError as error:  # Hatchling does not say which file it was reading.
        problem = Error(
            "a file that the build reads is not UTF-8",
            found=f"{error.reason} in {error.object[max(error.start - 30, 0) : error.end + 30]!r}",
            fix="save .gitignore, the readme and the licence as UTF-8",
        )
        raise SystemExit(f"error: {problem}") from None
    except (Error, OSError, TypeError, ValueError) as error:  # Hatchling raises the built-in ones.
        raise SystemExit(f"error: {error}") from None


def _refuse_to_drop_extensions() -> None:
    tools, script = read_toml(Path("pyproject.toml"))["tool"], Path("setup.py")
    setuptools = tools.get("setuptools")
    found = {
        "setup.py": script.is_file() and _EXTENSIONS.search(script.read_bytes()),
        "[tool.setuptools]": isinstance(setuptools, dict) and setuptools.get("ext-modules"),
        "[tool.scikit-build]": "scikit-build" in tools,
    }
    for place in filter(found.get, found):
        raise Error(
            f"{place} has extensions, which opforge's back end would leave out of the wheel",
            fix="keep your own back end, and give it opforge's hook: "
            "setup(distclass=opforge.packaging.setuptools.Distribution), or in CMake "
            "opforge_add_kernels. If they are no longer wanted, remove them",
        )


def _warn_of_a_bare_name(dependencies: list[str]) -> None:
    for requirement in map(Requirement, dependencies):
        if canonicalize_name(requirement.name) == "opforge" and not requirement.url:
            say(
                "warning: this wheel depends on opforge by name alone, so an installer may fetch a "
                'stranger\'s package from PyPI; write "opforge @ URL", or leave it out'
            )
