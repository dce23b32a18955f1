"""What the `load` functions for MindSpore, JAX and NumPy share."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from opforge.errors import Error, suggestion
from opforge.project.model import LIBRARY_ROOT, Project, open_library, open_package, open_project
from opforge.runtime import registry

Source = str | os.PathLike[str] | ModuleType


def open_source(project: Source) -> Project:
    if not isinstance(project, ModuleType):
        return open_project(project)
    if not (folders := list(getattr(project, "__path__", ()))):
        raise Error(
            f"{project.__name__} is not an imported package",
            fix="give the project's path, or its package",
        )
    return open_package(project.__name__.replace(".", "_"), Path(folders[0]))


def present(
    source: Source | None,
    binding: Callable[[registry.Operator, ModuleType], Any],
    module: ModuleType | None = None,
) -> ModuleType:
    """A module with a function for each operator. A broken operator raises when it is used."""
    project = open_library() if source is None else open_source(source)
    project.modules.supersede()
    operators = registry.library() if project.root == LIBRARY_ROOT else registry.enrol(project)
    module = module or ModuleType(project.package)
    module.__doc__ = f"The operators in {project.root}."
    broken: dict[str, Error] = {}

    def missing(name: str) -> Any:
        hint = suggestion(name, operators)
        raise broken.get(
            name, AttributeError(f"{project.package} has no operator {name!r}; {hint}")
        )

    vars(module).update(__getattr__=missing, __dir__=lambda: [*operators], __all__=[*operators])
    for name, operator in operators.items():
        try:
            setattr(module, name, binding(operator, module).function)
        except Error as error:
            broken[name] = error
    return module
