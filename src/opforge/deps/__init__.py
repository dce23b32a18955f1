"""Native libraries that kernels link: the system's copy first."""

from opforge.deps.locate import Dependency, locate

__all__ = ["Dependency", "locate"]
