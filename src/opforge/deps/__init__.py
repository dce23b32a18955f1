"""Headers and libraries that kernels need: the system's copy first, else one built from source."""

from opforge.deps.load import preload, supply
from opforge.deps.locate import Dependency, linked, locate

__all__ = ["Dependency", "linked", "locate", "preload", "supply"]
