"""Proves that a model is a dense decoder, and finds its tensors."""

from typing import Any

from opforge.models.generation.architecture import Architecture


class Recogniser:
    """Keeps one model's proofs. A copy or a pickle of it starts again."""

    def describe(self, model: Any) -> Architecture | str:
        """The model as it is at this moment, or why the fused decoder cannot serve it."""
        return "its layers have not been proved"
