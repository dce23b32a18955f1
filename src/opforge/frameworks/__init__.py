"""The adapters between the runtime and each framework."""

from opforge.frameworks.torch import access as access  # Registers; imports no framework.
