"""Speeds up Hugging Face models with the built-in library."""

from opforge.frameworks.transformers.patching import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
