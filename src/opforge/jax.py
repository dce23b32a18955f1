"""opforge's operators for JAX. PyTorch need not be installed."""

import importlib.util
from typing import Any

from opforge.errors import Error
from opforge.frameworks.modules import Source, present

__all__ = ["load"]

_OLDEST = (0, 10)


def load(project: Source | None = None) -> Any:
    """Give a module of a project's operators, which take and return JAX's arrays.

    project: a project's path, an installed package or its name, or None for the built-in library.
    """
    spec = importlib.util.find_spec("jax")
    if spec is None or spec.origin is None:
        raise Error("JAX is not installed", fix="pip install jax")
    import jax

    if jax.__version_info__ < _OLDEST:
        raise Error("this JAX is too old", needs="0.10 or later", found=jax.__version__)
    from opforge.frameworks.jax.binding import bind

    return present(project, bind)
