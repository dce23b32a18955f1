"""Speeds up a model with the library, wherever its own code provably computes the same."""

from opforge.models.acceleration import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
