"""accelerate: gives a model's modules new forward methods, reports on them, and removes them."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import torch

from opforge.errors import Error, suggestion
from opforge.models import adapted, hub
from opforge.models.fp8.installation import Fp8Layers
from opforge.models.generation import kernels
from opforge.models.generation.entry import can_generate
from opforge.models.generation.installation import Installation
from opforge.models.generation.outcome import Generation
from opforge.models.parts import UNDONE, Forward, Part, forward_for, leads_to, part_of
from opforge.models.patterns.fusion import fits
from opforge.models.planner import OPERATORS, Planner
from opforge.models.plans import Proof
from opforge.models.projections import calls
from opforge.models.projections.adapters import is_adapted
from opforge.models.tracing.origins import has_our_forward

_REPLACED_BY_OTHERS = "something else has replaced its forward"
_NOT_CALLED = "it has not been called"


class Acceleration:
    """What accelerate did to a model, as it stands now. Print it for a summary."""

    _model: Any = None
    """Where to look for adapters, which may be added at any time."""
    _skip: Collection[str] = ()
    _fp8 = Fp8Layers()

    def __init__(self) -> None:
        self._installed: dict[str, tuple[Any, Forward]] = {}
        self._left: dict[str, str] = {}
        self._classes: dict[str, str] = {}
        self._swappable: list[tuple[Any, Any]] = []
        self._swapping: list[Any] = []
        self._last: tuple[dict[str, tuple[str, ...]], dict[str, str]] | None = None
        self._generating = Installation()

    @property
    def generation(self) -> Generation | None:
        """Which loop the last generate call ran, and why. None until there has been one."""
        return self._generating.log.last

    @property
    def extra_bytes(self) -> int:
        """The memory that weights="int8" takes beside the model's own, from the first generate."""
        return self._generating.extra_bytes

    @property
    def replaced(self) -> dict[str, tuple[str, ...]]:
        """The operators that each changed module calls, by its name in the model."""
        if self._last:
            return self._last[0]
        used = {name: each.operators for name, each in self._states() if isinstance(each, Proof)}
        used |= self._fp8.replaced
        return used | {name: adapted.OPERATORS for name, _, why in self._adapters() if not why}

    @property
    def left(self) -> dict[str, str]:
        """Why each module that might have been changed runs its own code."""
        if self._last:
            return self._left
        reasons = {name: each for name, each in self._states() if isinstance(each, str)}
        reasons |= self._fp8.left
        return self._left | reasons | {name: why for name, _, why in self._adapters() if why}

    @property
    def bypassed(self) -> dict[str, str]:
        """The replaced modules whose operators the calls so far have not used, or not always."""
        if self._last:
            return self._last[1]
        proofs = {name: each for name, each in self._states() if isinstance(each, Proof)}
        parts = {name: self._installed[name][1].args[0] for name in proofs}
        ran = {name for name, part in parts.items() if part.ran or part.plan.compiled.value}
        inside = {name: proof.absorbed + proof.projections for name, proof in proofs.items()}
        ran |= {f"{name}.{child}".lstrip(".") for name in ran for child in inside[name]}
        reasons = self._fp8.bypassed(_NOT_CALLED)
        for name, proof in proofs.items():
            if name not in ran:
                reasons[name] = _NOT_CALLED
            elif proof.declined.value:
                reasons[name] = "a call ran its own code, because an operator did not suit it"
            elif proof.used and not proof.used.value:
                reasons[name] = proof.unused
        compiled = any(part.plan.compiled.value for part in parts.values())
        for name, module, why in self._adapters():
            if why is None and module not in calls.suited:
                reasons[name] = adapted.COMPILED if compiled else _NOT_CALLED
            elif why is None and not calls.suited[module]:
                reasons[name] = adapted.UNSUITED
        return reasons

    def _adapters(self) -> Iterator[tuple[str, Any, str | None]]:
        """PEFT's layers as they are now, each with the reason why it runs its own code, if any."""
        modules = self._model.named_modules() if self._model is not None else ()
        layers = {name: module for name, module in modules if is_adapted(module)}
        states = self._states() if layers else ()
        proofs = {name: each for name, each in states if isinstance(each, Proof)}
        run = {f"{n}.{child}".lstrip(".") for n in proofs for child in proofs[n].projections}
        for name, module in layers.items():
            self._classes[name] = f"{type(module).__name__} of PEFT"
            reached = name in run or "forward" in vars(module)
            yield name, module, adapted.why_not_fused(module, reached, self._skip)

    def _states(self) -> Iterator[tuple[str, Proof | str]]:
        hub.reinstall(self._swappable)
        for name, (module, forward) in self._installed.items():
            part = forward.args[0]
            if is_adapted(module):
                continue
            if not leads_to(vars(module).get("forward"), part, module):
                yield name, _REPLACED_BY_OTHERS
            else:
                plan = part.current(module)
                yield (
                    name,
                    (plan.proof and (_why_weights_do_not_fit(module) or plan.proof)) or plan.reason,
                )

    def undo(self) -> None:
        """Give the model its own forward methods back. A second call does nothing.

        What has wrapped a forward since stays, and now calls the model's own.
        """
        if self._last:
            return
        self._last, self._left = (self.replaced, self.bypassed), self.left
        displaced = any("_kernel_repo" in vars(module) for module, _ in self._swappable)
        self._swappable.clear()
        for module, forward in self._installed.values():
            forward.args[0].plan = UNDONE
            if part_of(vars(module).get("forward")) is forward.args[0]:
                del module.forward
        for model in self._swapping:
            for method in hub.SWAPPING_METHODS:
                if getattr(vars(model).get(method), "func", None) is hub.swap:
                    delattr(model, method)
            if displaced and model.use_kernels:
                model.set_use_kernels(True)
        self._installed.clear()
        self._model = None
        self._swapping.clear()
        self._generating.undo()
        self._fp8.undo()

    def __repr__(self) -> str:
        replaced, bypassed = self.replaced, self.bypassed
        if all(bypassed.get(name) == _NOT_CALLED for name in replaced):
            bypassed = {}  # Nothing has run yet.
        lines = [summary(self._classes, replaced, self.left, bypassed)]
        if extra_bytes := self.extra_bytes:
            lines.append(f"int8 weights for generate take {extra_bytes / 2**20:.1f} MiB more")
        if last := self.generation:
            why = f": {last.reason}" if last.reason else ""
            lines.append(f"the last generate ran the {last.path} loop{why}")
        return "\n".join(lines)


def summary(
    classes: dict[str, str],
    replaced: dict[str, tuple[str, ...]],
    left: dict[str, str],
    bypassed: dict[str, str],
) -> str:
    notes = [("replaced", name, ", ".join(used)) for name, used in replaced.items()]
    notes += [("left", name, reason) for name, reason in left.items()]
    notes += [("bypassed", name, reason) for name, reason in bypassed.items()]
    counts = Counter((verb, classes[name], note) for verb, name, note in notes)
    return "\n".join(f"{verb:8} {n:3} {cls}: {note}" for (verb, cls, note), n in counts.items())


def _why_weights_do_not_fit(module: Any) -> str | None:
    for parameter in module.parameters(recurse=False):
        if not fits(parameter):
            return f"it holds a {type(parameter).__name__} of {parameter.dtype}"
    first = next(module.parameters(), None)
    return "its weights are float64" if first is not None and first.dtype is torch.float64 else None


def _why_taken(module: Any) -> str | None:
    forward = vars(module).get("forward")
    if forward is None or hub.has_default_kernel(module):
        return None
    if (part := part_of(forward)) and forward.__self__ is module:
        return None if part.plan is UNDONE else "it is accelerated already"
    return "it is accelerated already" if has_our_forward(module) else _REPLACED_BY_OTHERS


def accelerate(
    model: Any,
    *,
    skip: Iterable[str] = (),
    weights: Literal["int8"] | None = None,
    matmul: Literal["fp8"] | None = None,
) -> Acceleration:
    """Make a model call opforge's operators wherever it computes the same. Only it changes.

    skip: operators not to use. With "linear_cross_entropy", training keeps its logits.
    weights: with "int8", generate decodes from 8-bit copies of the weights.
    matmul: with "fp8", the linear layers of the model's blocks train with FP8 products.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    known = OPERATORS | kernels.OPERATORS
    for name in sorted(skipped - known):
        raise Error(f"accelerate uses no operator {name!r}", fix=suggestion(name, known))
    if weights not in (None, "int8"):
        raise Error("accelerate has no such weights", needs='"int8" or None', found=repr(weights))
    if matmul not in (None, "fp8"):
        raise Error("accelerate has no such matmul", needs='"fp8" or None', found=repr(matmul))
    modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
    if weights and not any(map(can_generate, modules.values())):
        raise Error(
            f"{type(model).__name__} has no generate method to use {weights} weights",
            fix="pass a model such as AutoModelForCausalLM gives, or leave weights out",
        )

    report, planner = Acceleration(), Planner(skipped)
    report._model, report._skip = model, planner.skip
    if matmul:
        report._fp8 = Fp8Layers(modules)
        report._classes = {name: type(modules[name]).__name__ for name in report._fp8.names}
    # Children first: a layer's proof depends on which forward its norm has.
    for name, module in reversed(modules.items()):
        plan = planner.known(module) or planner.prove(module)
        if not (plan.proof or plan.expected):
            continue
        report._classes[name] = type(module).__name__
        if reason := _why_taken(module) or plan.reason:
            if not is_adapted(module):
                report._left[name] = reason
        else:
            module.forward = forward = forward_for(Part(planner, plan), module)
            report._installed[name] = module, forward
    if not report._classes:
        raise Error(
            f"cannot accelerate {type(model).__name__}: no part of it matches an operator",
            needs="a torch.nn.Module with norms, gated MLPs, rotary embeddings or experts",
            fix="call the operators in opforge.ops from the model's own code",
        )
    report._installed = dict(reversed(report._installed.items()))
    report._left = dict(reversed(report._left.items()))
    _outlast_swaps(report, modules.values())
    report._fp8.install()
    report._generating = Installation(modules.values(), skipped, weights)
    return report


def _outlast_swaps(report: Acceleration, modules: Iterable[Any]) -> None:
    swappable = report._swappable
    swappable += [pair for pair in report._installed.values() if hub.is_swappable(pair[0])]
    for model in modules if swappable else ():
        methods = [
            m for m in hub.SWAPPING_METHODS if hasattr(type(model), m) and m not in vars(model)
        ]
        for method in methods:
            setattr(model, method, functools.partial(hub.swap, method, swappable, model))
        if methods:
            report._swapping.append(model)
            if part := part_of(vars(model).get("forward")):
                part.swappable = swappable
