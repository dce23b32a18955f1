"""MindSpore's graph-pass plugins, which unlike kernels must be linked against their framework."""

from opforge.build.plugins.builder import build_plugins
from opforge.build.plugins.packed import pack_plugins

__all__ = ["build_plugins", "pack_plugins"]
