"""accelerate: gives one model's modules new forward methods, and takes them away again."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable
from typing import Any

from opforge.errors import Error, suggestion
from opforge.frameworks.transformers.families import FAMILIES, identify


class _ModelForward(functools.partial[Any]):
    """A whole model's forward, which Hugging Face's mixed precision can wrap as it does a method.

    Given no __func__, it wraps a closure, and a deep copy then runs the original's weights.
    """

    @property
    def __func__(self) -> Any:
        unbound = functools.partial(self.func, self.args[0])

        def forward(*args: Any, **kwargs: Any) -> Any:
            return unbound(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(unbound)
        return forward

    def was_rebound_as(self, method: Any) -> bool:
        """Whether `method` is what that wrapper leaves when it is removed."""
        return (
            inspect.ismethod(method) and getattr(method, "__code__", None) is self.__func__.__code__
        )


class Acceleration:
    """What accelerate did to a model. Print it for a summary."""

    def __init__(self) -> None:
        self.replaced: dict[str, tuple[str, ...]] = {}
        """The operators that each changed module now calls, by its name in the model."""
        self.left: dict[str, str] = {}
        """Why each module that might have been changed was not."""
        self._installed: list[tuple[Any, Any]] = []
        self._classes: dict[str, str] = {}

    def undo(self) -> None:
        """Give the model its own forward methods back. A second call does nothing."""
        for module, forward in self._installed:
            now = vars(module).get("forward", forward)
            rebound = isinstance(forward, _ModelForward) and forward.was_rebound_as(now)
            if now is not forward and not rebound:
                raise Error(
                    f"cannot undo: something has since wrapped {type(module).__name__}.forward",
                    fix="remove that wrapper first",
                )
        for module, _ in self._installed:
            vars(module).pop("forward", None)
        self._installed.clear()

    def __repr__(self) -> str:
        notes = [("replaced", name, ", ".join(used)) for name, used in self.replaced.items()]
        notes += [("left", name, reason) for name, reason in self.left.items()]
        counts = Counter((verb, self._classes[name], note) for verb, name, note in notes)
        return "\n".join(
            f"{verb:8} {count:3} {cls}: {note}" for (verb, cls, note), count in counts.items()
        )


def accelerate(model: Any, *, skip: Iterable[str] = ()) -> Acceleration:
    """Make a Hugging Face model call opforge's operators. Only this instance changes.

    skip: operators not to use. With "linear_cross_entropy", training keeps its logits.
    """
    modules = model.named_modules() if hasattr(model, "named_modules") else ()
    known = [(name, each, found) for name, each in modules if (found := identify(type(each)))]
    if not known:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        raise Error(
            f"cannot accelerate {type(model).__name__}: it has no module of a known family",
            needs=f"a transformers model of type {', '.join(f.model_type for f in FAMILIES)}",
            found=f"model type {model_type}" if model_type else "no config.model_type",
            fix="call the operators in opforge.ops from the model's own code",
        )
    from opforge.frameworks.transformers.parts import OPERATORS, PARTS, why_left

    skipped = {skip} if isinstance(skip, str) else set(skip)
    for name in sorted(skipped - OPERATORS):
        raise Error(f"accelerate uses no operator {name!r}", fix=suggestion(name, OPERATORS))

    report = Acceleration()
    for name, module, (family, role) in known:
        part = PARTS[role]
        report._classes[name] = type(module).__name__
        # add_rms_norm stands in for a call of rms_norm, so it goes when that does.
        used = (*part.operators, "rms_norm") if role == "layer" else part.operators
        unwanted = sorted(skipped.intersection(used))
        if reason := f"skip names {unwanted[0]}" if unwanted else why_left(module, family, part):
            report.left[name] = reason
        else:
            # Unlike a closure or a bound method, a partial survives both deepcopy and pickle.
            bind = _ModelForward if role == "head" else functools.partial
            report._installed.append((module, bind(part.forward, family, module)))
            report.replaced[name] = part.operators
    for module, forward in report._installed:
        module.forward = forward
    return report
