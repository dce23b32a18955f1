"""Native libraries that kernels link: the system's copy first, else one built from source."""

from opforge.deps.load import preload
from opforge.deps.locate import Dependency, locate

__all__ = ["Dependency", "locate", "preload"]
