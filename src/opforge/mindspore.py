"""opforge's operators and graph-pass plugins, for MindSpore. PyTorch need not be installed."""

from pathlib import Path
from typing import Any

from opforge.frameworks.modules import Source, open_source, present
from opforge.frameworks.versions import require

__all__ = ["load", "register_plugin"]


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return MindSpore's tensors.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    require("MindSpore", "mindspore", '"numpy<2"')
    from opforge.frameworks.mindspore.binding import Binding, new_module

    return present(project, Binding, new_module())


def register_plugin(project: Source, name: str, *, device: str = "all") -> Path:
    """Have every graph that is compiled from now on go through a plugin's passes.

    The plugin is built if need be, and first tried in a child process. Gives its library.
    device: "cpu", "gpu", "ascend" or "all".
    """
    require("MindSpore", "mindspore", '"numpy<2"')
    from opforge.frameworks.mindspore.plugins import register

    return register(open_source(project), name, device)
