"""Runs a language model's own forward with an output projection that gives deferred logits."""

import dataclasses
import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch

from opforge.models.linear import is_plain_linear
from opforge.models.loss import scoring
from opforge.models.loss.logits import Logits, Product, made_real
from opforge.models.loss.outputs import without_logits
from opforge.models.patterns.fusion import fits, is_autocast
from opforge.models.plans import Flag, Proof
from opforge.models.traced import refuse_skipped
from opforge.models.tracing import bytecode, origins
from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program, attribute
from opforge.models.tracing.trace import signature

OPERATORS = ("linear_cross_entropy",)


def head_name(module: Any) -> str | None:
    """The child that gives the logits, if this is a model of transformers that takes labels."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters:
        return None
    try:
        head = module.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return next((name for name, child in module.named_children() if child is head), None)


def prove_head(program: Program, module: Any, skip: Collection[str]) -> Proof:
    refuse_skipped(OPERATORS, skip)
    name, stock = head_name(module), type(module).forward
    assert name is not None
    plain = f"{program.name(is_plain_linear)}({attribute('self', name)})"
    if not is_plain_linear(getattr(module, name)):
        program.require(f"not {plain}")
        raise Unproved(f"has a {name} that is not a plain Linear without hooks")
    program.require(plain)

    # Logits is no tensor, so only code that is known not to mind may be given one.
    core = origins.undecorated(stock)
    origins.require_unpatched(program, core)
    _require_stock_loss(program, module, core)
    if not bytecode.only_reads_attributes(core.__code__, "self"):
        raise Unproved("has a forward that changes the model or passes it on")
    kinds = _output_classes(core)
    declined, fused = Flag(), Flag()

    def deferring(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        output: Any = core(_Deferring(model, name), *args, **kwargs)
        logits = output.get("logits") if isinstance(output, dict) else None
        if isinstance(logits, Logits) and logits.product.fused and not logits.product.computed:
            for kind, silent in kinds:
                if type(output) is kind:
                    fused.set()
                    return silent(**{k: made_real(v) for k, v in output.items() if k != "logits"})
        declined.set()
        if isinstance(output, dict):
            return type(output)(**{key: made_real(value) for key, value in output.items()})
        return made_real(output)

    def scoring_labels(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(scoring.ARGUMENT)
        output: Any = core(_Deferring(model, name), *args, **kwargs)
        answer, logits = request.answer(output), output["logits"]
        (fused if isinstance(logits, Logits) and logits.product.fused else declined).set()
        return answer

    decorated, scored = (origins.redecorated(stock, each) for each in (deferring, scoring_labels))
    position = list(signature(core).parameters).index("labels") - 1

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scoring.ARGUMENT in kwargs:
            return scored(model, *args, **kwargs)
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if labels is None or not model.training or _wants_logits(model, kwargs):
            return stock(model, *args, **kwargs)
        return decorated(model, *args, **kwargs)

    unused = "it has not been called with labels in training mode"
    return Proof(forward, OPERATORS, declined, fused, unused)


def _require_stock_loss(program: Program, module: Any, core: Any) -> None:
    for function in ("torch.nn.functional.cross_entropy", "torch.nn.CrossEntropyLoss.forward"):
        path = function.replace("torch", program.name(torch), 1)
        program.pin(path, value := eval(path, program.namespace))
        origins.require_unpatched(program, value)
    if "loss_function" not in core.__code__.co_names:
        if "CrossEntropyLoss" not in core.__code__.co_names:
            raise Unproved("does not compute a cross entropy itself")
        return
    # Reading model.loss_function may log a warning, so this reads what that property does.
    declared = sys.modules["transformers.modeling_utils"].PreTrainedModel.loss_function
    program.pin("type(self).loss_function", type(module).loss_function)
    losses = sys.modules["transformers.loss.loss_utils"].LOSS_MAPPING
    program.pin("getattr(self, 'loss_type', None)", kind := getattr(module, "loss_type", None))
    kind = kind if kind in losses else "ForCausalLM"
    path = f"getattr(self, '_loss_function', {program.name(losses)}[{kind!r}])"
    program.pin(path, function := getattr(module, "_loss_function", losses[kind]))
    if type(module).loss_function is not declared or not origins.comes_from(
        function, "transformers"
    ):
        raise Unproved("has a loss function of its own")
    origins.require_unpatched(program, function)


def _output_classes(core: Any) -> list[tuple[Any, Any]]:
    named = (core.__globals__.get(chain[0]) for chain in bytecode.global_chains(core.__code__))
    kinds = [
        (each, without_logits(each))
        for each in named
        if isinstance(each, type)
        and issubclass(each, dict)
        and dataclasses.is_dataclass(each)
        and "logits" in [field.name for field in dataclasses.fields(each)]
    ]
    if not kinds:
        raise Unproved("returns no output class that has logits")
    return kinds


def _wants_logits(model: Any, kwargs: dict[str, Any]) -> bool:
    """A tuple would close the gap that they left, and nobody keeps a few logits for nothing."""
    as_dict, kept = kwargs.get("return_dict"), kwargs.get("logits_to_keep", 0)
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return not as_dict or not isinstance(kept, int) or kept != 0


class _Deferring:
    """The model as its forward sees it. Nothing is changed on the real one, so threads are safe."""

    def __init__(self, model: Any, name: str) -> None:
        self._opforge_model, self._opforge_name = model, name

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._opforge_model, name)
        return _Head(value) if name == self._opforge_name else value


class _Head:
    def __init__(self, head: Any) -> None:
        self._opforge_head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opforge_head, name)

    def __call__(self, hidden: Any) -> Any:
        head = self._opforge_head
        if not (fits(hidden) and fits(head.weight)) or hidden.ndim < 2:
            return head(hidden)
        if is_autocast(hidden):
            return Logits(Product(head, hidden), torch.get_autocast_dtype(hidden.device.type))
        if hidden.dtype is not head.weight.dtype:
            return head(hidden)
        return Logits(Product(head, hidden), hidden.dtype)
