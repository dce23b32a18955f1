"""opforge's operators and graph-pass plugins, for MindSpore. PyTorch need not be installed."""

import importlib.util
from pathlib import Path
from typing import Any

from opforge.errors import Error
from opforge.frameworks.modules import Source, open_source, present

__all__ = ["load", "register_plugin"]

_OLDEST = (2, 9)


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return MindSpore's tensors.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    _require_mindspore()
    from opforge.frameworks.mindspore.binding import bind, new_module

    return present(project, bind, new_module())


def register_plugin(project: Source, name: str, *, device: str = "all") -> Path:
    """Have every graph that is compiled from now on go through a plugin's passes.

    The plugin is built if need be, and first tried in a child process. Gives its library.
    device: "cpu", "gpu", "ascend" or "all".
    """
    _require_mindspore()
    from opforge.frameworks.mindspore.plugins import register

    return register(open_source(project), name, device)


def _require_mindspore() -> None:
    spec = importlib.util.find_spec("mindspore")
    if spec is None or spec.origin is None:
        raise Error("MindSpore is not installed", fix='pip install mindspore "numpy<2"')
    import mindspore

    if tuple(map(int, mindspore.__version__.split(".")[:2])) < _OLDEST:
        raise Error("this MindSpore is too old", needs="2.9 or later", found=mindspore.__version__)
