"""Proves that a model is a dense decoder, and finds its tensors."""

from collections.abc import Callable
from typing import Any

import torch

from opforge.frameworks.torch import compat
from opforge.models.generation.architecture import Architecture
from opforge.models.generation.recognition.layers import Reader
from opforge.models.generation.recognition.trace import trace_model
from opforge.models.patterns.fusion import fits, is_autocast
from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program


class Recogniser:
    """Keeps one model's proof. A copy or a pickle of it starts again."""

    def __init__(self) -> None:
        self._proof: tuple[Callable[[Any], bool], Callable[[], Architecture | str]] | None = None

    def __reduce__(self) -> Any:
        return Recogniser, ()

    def describe(self, model: Any) -> Architecture | str:
        """The model as it is at this moment, or why the fused decoder cannot serve it."""
        if compat.has_global_forward_hooks():
            return "there is a hook for every module"
        if (proof := self._proof) is None or not proof[0](model):
            proof = self._proof = _prove(model)
        return proof[1]()


def _prove(model: Any) -> tuple[Callable[[Any], bool], Callable[[], Architecture | str]]:
    program = Program()
    reader = Reader(program)
    try:
        with torch.no_grad():
            build = reader.architecture(trace_model(program, model))
    except Unproved as error:
        reason = f"the model {error}"
        return program.checker(), lambda: reason

    def describe() -> Architecture | str:
        return _why_tensors_do_not_fit([read() for read in reader.tensors]) or build()

    return program.checker(), describe


def _why_tensors_do_not_fit(tensors: list[Any]) -> str | None:
    first = tensors[0]
    for tensor in tensors:
        if type(tensor) not in (torch.nn.Parameter, torch.Tensor) or not fits(tensor):
            return f"the model has a weight that is a {type(tensor).__name__} of {tensor.dtype}"
        if tensor.dtype is not first.dtype or tensor.device != first.device:
            return "the model's weights differ in dtype or device"
        if not tensor.is_contiguous():
            return "the model has a weight that is not contiguous"
    return "autocast is on" if is_autocast(first) else None
