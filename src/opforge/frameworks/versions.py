"""The oldest release of each framework that opforge works with."""

import importlib.util

from opforge.errors import Error
from opforge.platforms.tools import release

OLDEST = {"PyTorch": "2.9", "JAX": "0.10", "MindSpore": "2.9"}


def require(title: str, package: str, also: str = "") -> None:
    """Import a framework. Raises Error if it is not installed, or is too old."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise Error(f"{title} is not installed", fix=f"pip install {package} {also}".strip())
    found = importlib.import_module(package).__version__
    if release(found) < release(OLDEST.get(title)):
        raise Error(f"this {title} is too old", needs=f"{OLDEST[title]} or later", found=found)
