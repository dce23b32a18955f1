"""Adds a project's kernels to a wheel that setuptools builds: setup(distclass=Distribution)."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import setuptools
from setuptools.errors import ExecError

from opforge.errors import Error
from opforge.packaging.contents import build_inputs, operator_modules, stage
from opforge.packaging.targets import read_targets
from opforge.project.model import Project, open_home

_COMMAND = "build_kernels"


class Distribution(setuptools.Distribution):
    """Leaves every command that setup.py replaces, such as build_ext, as it is."""

    def has_ext_modules(self) -> bool:
        return True  # Or a wheel with only kernels would be tagged as pure Python.

    def get_command_obj(self, command: str, create: Any = True) -> Any:
        self.cmdclass.setdefault(_COMMAND, _BuildKernels)
        found: Any = super().get_command_obj(command, create)
        if command == "build" and found and (_COMMAND, None) not in found.sub_commands:
            found.sub_commands = [*found.sub_commands, (_COMMAND, None)]
        return found


class _BuildKernels(setuptools.Command):
    description = "build opforge's kernels into the package"
    user_options: ClassVar[list[Any]] = []
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib: Any = None
        self._outputs: list[Path] = []

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    def run(self) -> None:
        if self.editable_mode:  # Each kernel is then built on first use, and after an edit.
            return
        with _project() as project:
            package = Path(self.build_lib, project.package)
            self._outputs = stage(project, read_targets(), package)
        for source in sorted(operator_modules(project)):
            copy = package / source.relative_to(project.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            self._outputs.append(shutil.copyfile(source, copy))

    def get_source_files(self) -> list[str]:
        """For the sdist."""
        with _project() as project:
            return [str(path.relative_to(Path.cwd().resolve())) for path in build_inputs(project)]

    def get_outputs(self) -> list[str]:
        return list(map(str, self._outputs))


@contextlib.contextmanager
def _project() -> Iterator[Project]:
    """An expected failure inside ends setuptools with a message, not a trace."""
    try:
        yield open_home(Path.cwd())
    except Error as error:
        raise ExecError(str(error)) from None
