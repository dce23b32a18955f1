"""opforge's operators for NumPy's arrays. No other framework need be installed."""

from typing import Any

from opforge.frameworks.modules import Source, present
from opforge.frameworks.versions import require

__all__ = ["load"]


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return NumPy's arrays.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    require("NumPy", "numpy")
    from opforge.frameworks.numpy.binding import Binding

    return present(project, Binding)
