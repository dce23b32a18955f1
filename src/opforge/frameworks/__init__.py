"""The adapters between the runtime and each framework."""
