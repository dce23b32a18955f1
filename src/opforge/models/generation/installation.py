"""Gives the models inside a module our generate method, and takes it away again."""

from collections.abc import Collection, Iterable
from typing import Any

from opforge.models.generation.entry import Generate, can_generate
from opforge.models.generation.outcome import Generation, Log


class Installation:
    def __init__(
        self, modules: Iterable[Any] = (), skip: Collection[str] = (), weights: str | None = None
    ) -> None:
        self.log = Log()
        self._installed: list[tuple[Generate, Generate | None]] = []
        """Each with the one that it displaced."""
        for model in filter(can_generate, modules):
            present = vars(model).get("generate")
            if present is not None and not isinstance(present, Generate):
                self.log.last = Generation("stock", "something else has replaced generate")
            elif present and present.engine and weights in (None, present.engine.weights):
                self.log = present.log
            else:
                model.generate = Generate(model, self.log, skip, weights)
                self._installed.append((model.generate, present))

    @property
    def extra_bytes(self) -> int:
        ours = [each for each, _ in self._installed]
        return sum(each.engine.extra_bytes(each.__self__) for each in ours if each.engine)

    def undo(self) -> None:
        for generate, displaced in self._installed:
            generate.engine, model = None, generate.__self__
            if vars(model).get("generate") is generate:
                del model.generate
                if displaced and displaced.engine:
                    model.generate = displaced
        self._installed.clear()
