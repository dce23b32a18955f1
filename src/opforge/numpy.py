"""opforge's operators for NumPy's arrays. No other framework need be installed."""

import importlib.util
from typing import Any

from opforge.errors import Error
from opforge.frameworks.modules import Source, present

__all__ = ["load"]


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return NumPy's arrays.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    spec = importlib.util.find_spec("numpy")
    if spec is None or spec.origin is None:
        raise Error("NumPy is not installed", fix="pip install numpy")
    from opforge.frameworks.numpy.binding import bind

    return present(project, bind)
