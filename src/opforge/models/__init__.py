"""Speeds up a model with the library, wherever its own code provably computes the same."""

from opforge.models.acceleration import Acceleration, accelerate
from opforge.models.loss.scoring import log_probs

__all__ = ["Acceleration", "accelerate", "log_probs"]
