"""The oldest release of each framework that opforge works with."""

import importlib.util
import sys

from opforge.errors import Error
from opforge.platforms.tools import release

OLDEST = {"PyTorch": "2.9", "JAX": "0.10", "MindSpore": "2.9"}


def require(title: str, package: str, also: str = "") -> None:
    """Import a framework. Raises Error if it is not installed, or is too old."""
    # Any folder of that name has a spec, with no origin. A proxy for the module has no spec.
    present = sys.modules.get(package) or getattr(importlib.util.find_spec(package), "origin", None)
    found = getattr(importlib.import_module(package), "__version__", None) if present else None
    if found is None:
        raise Error(f"{title} is not installed", fix=f"pip install {package} {also}".strip())
    if () < release(found) < release(OLDEST.get(title)):  # A vendor's may start with no number.
        raise Error(f"this {title} is too old", needs=f"{OLDEST[title]} or later", found=found)
