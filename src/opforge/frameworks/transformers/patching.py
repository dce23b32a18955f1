"""The whole model's forward in such a pickle, and the report that may have been saved with it."""

import functools
from typing import Any

from opforge.frameworks.transformers.forwards import PART, forward
from opforge.models.acceleration import summary
from opforge.models.parts import UNDONE, Forward, Part
from opforge.models.planner import Planner


class _ModelForward(Forward):
    __reduce__ = functools.partial.__reduce__


class Acceleration:
    replaced: dict[str, tuple[str, ...]]
    left: dict[str, str]
    _installed: list[tuple[Any, Any]]
    _classes: dict[str, str]

    def undo(self) -> None:
        for module, _ in self._installed:
            if getattr(vars(module).get("forward"), "func", None) is forward:
                del module.forward
                vars(module).pop(PART, None)
            else:  # Something has wrapped it, and goes on calling it.
                setattr(module, PART, Part(Planner(), UNDONE))
        self._installed.clear()

    def __repr__(self) -> str:
        return summary(self._classes, self.replaced, self.left, {})
