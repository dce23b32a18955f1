"""opforge's operators for JAX. PyTorch need not be installed."""

from typing import Any

from opforge.frameworks.modules import Source, present
from opforge.frameworks.versions import require

__all__ = ["load"]


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return JAX's arrays.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    require("JAX", "jax")
    from opforge.frameworks.jax.binding import Binding

    return present(project, Binding)
