"""opforge's operators and graph-pass plugins, for MindSpore. PyTorch need not be installed."""

import importlib.util
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from opforge.errors import Error
from opforge.project.model import LIBRARY_ROOT, Project, open_library, open_package, open_project

__all__ = ["load", "register_plugin"]

_Source = str | os.PathLike[str] | ModuleType
_OLDEST = (2, 9)


def load(project: _Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return MindSpore's tensors.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    _require_mindspore()
    from opforge.frameworks.mindspore.binding import present
    from opforge.runtime import registry

    opened = open_library() if project is None else _open(project)
    opened.modules.supersede()
    operators = registry.library() if opened.root == LIBRARY_ROOT else registry.enrol(opened)
    return present(opened, operators)


def register_plugin(project: _Source, name: str, *, device: str = "all") -> Path:
    """Have every graph that is compiled from now on go through a plugin's passes.

    The plugin is built if need be, and first tried in a child process. Gives its library.
    device: "cpu", "gpu", "ascend" or "all".
    """
    _require_mindspore()
    from opforge.frameworks.mindspore.plugins import register

    return register(_open(project), name, device)


def _open(project: _Source) -> Project:
    if not isinstance(project, ModuleType):
        return open_project(project)
    if not (folders := list(getattr(project, "__path__", ()))):
        raise Error(
            f"{project.__name__} is not an imported package",
            fix="give the project's path, or its package",
        )
    return open_package(project.__name__.replace(".", "_"), Path(folders[0]))


def _require_mindspore() -> None:
    spec = importlib.util.find_spec("mindspore")
    if spec is None or spec.origin is None:
        raise Error("MindSpore is not installed", fix='pip install mindspore "numpy<2"')
    import mindspore

    if tuple(map(int, mindspore.__version__.split(".")[:2])) < _OLDEST:
        raise Error("this MindSpore is too old", needs="2.9 or later", found=mindspore.__version__)
