"""The generate method that a model is given."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch

from opforge.models.generation.engine import Engine
from opforge.models.generation.outcome import Generation, Log, Unserved
from opforge.models.generation.patches import require_stock_loop

_log = logging.getLogger("opforge")

_OTHER_LOOPS = {
    "_beam_search": "beam search has a loop of its own",
    "_assisted_decoding": "assisted decoding has a loop of its own",
}


def can_generate(module: Any) -> bool:
    utils = sys.modules.get("transformers.generation.utils")
    return utils is not None and isinstance(module, utils.GenerationMixin)


class Generate:
    """Stands on a model as `generate`. A copy or a pickle has only the settings."""

    def __init__(self, model: Any, log: Log, skip: Collection[str], weights: str | None) -> None:
        self.__self__, self.log = model, log
        self.engine: Engine | None = Engine(skip, weights)
        """None after undo()."""
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model, engine = self.__self__, self.engine
        stock = type(model).generate
        if engine is None or torch.compiler.is_dynamo_compiling():
            return stock(model, *args, **kwargs)
        try:
            require_stock_loop(model)
            if kwargs.get("custom_generate") or kwargs.get("trust_remote_code") or len(args) > 10:
                raise Unserved("the call may bring a loop of its own, as custom_generate does")
            if kwargs.get("cache_implementation") == "paged":
                raise Unserved("continuous batching has a loop of its own")
        except Unserved as reason:
            self._note_stock(engine, str(reason))
        else:
            loop = functools.partial(self._run_loop, engine, kwargs.values())
            return stock(_stand_in_class(model.__class__)(model, loop), *args, **kwargs)
        return stock(model, *args, **kwargs)

    def _run_loop(
        self, engine: Engine, given: Collection[Any], name: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        model = self.__self__
        try:
            if name != "_sample":
                raise Unserved(_OTHER_LOOPS.get(name, f"it runs {name}"))
            run = engine.prepare(model, given, *args, **kwargs)
        except Unserved as reason:
            self._note_stock(engine, str(reason))
        else:
            self.log.last = Generation("fused")
            return run()
        return getattr(type(model), name)(model, *args, **kwargs)

    def _note_stock(self, engine: Engine, reason: str) -> None:
        self.log.last = Generation("stock", reason)
        if engine.weights and reason not in self._warned:
            self._warned.add(reason)
            _log.warning("opforge: generate() does not use %s weights: %s", engine.weights, reason)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.__self__).generate, self.__self__))

    @property
    def __name__(self) -> str:
        return "generate"


class _StandIn:
    """The model, as transformers' generate sees it while it prepares a call.

    generate takes its loop from the class of `self`, so this is how one instance gets another.
    A `custom_generate` function would not do: generate then drops the tokenizer that stop strings
    need, the streamer and synced_gpus, and skips its checks of beams and assistants.
    """

    def __init__(self, model: Any, loop: Callable[..., Any]) -> None:
        vars(self).update(_opforge_model=model, _opforge_loop=loop)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opforge_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._opforge_model, name, value)


@functools.cache
def _stand_in_class(model_class: type) -> type[_StandIn]:
    def loop(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(model_class, name))  # generate reads its signature.
        def method(self: _StandIn, /, *args: Any, **kwargs: Any) -> Any:
            return self._opforge_loop(name, *args, **kwargs)

        return method

    names = sys.modules["transformers.generation.utils"].GENERATION_MODES_MAPPING.values()
    loops = {name: loop(name) for name in names if hasattr(model_class, name)}
    return type(model_class.__name__, (_StandIn,), loops)
