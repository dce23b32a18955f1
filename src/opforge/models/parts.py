"""The forward that a module is given. It checks its plan's guards, and replans if they fail."""

import copy
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch

from opforge.frameworks.torch import compat
from opforge.models import hub
from opforge.models.planner import Planner
from opforge.models.plans import Plan, always, never, own_forward
from opforge.models.tracing import origins
from opforge.models.tracing.bytecode import global_chains

MAX_PROOFS = 16
"""For one module. One whose settings change at every call would otherwise be traced each time."""

UNDONE = Plan(always, reason="undo() has restored it")
_UNPLANNED = Plan(never)
_RESTLESS = Plan(always, reason=f"its code or settings have changed {MAX_PROOFS} times")


class Part:
    """What is known of one module."""

    def __init__(self, planner: Planner, plan: Plan = _UNPLANNED) -> None:
        self.planner = planner
        self.plan = plan
        self.ran = False
        self.swappable: list[tuple[Any, Any]] = []
        """For a whole model: the forwards inside it that a swap of kernels can remove."""
        self._proofs = 0

    def __getstate__(self) -> dict[str, Any]:
        """What a pickle holds. A proof is made again from the code that then loads it."""
        return {"planner": self.planner, "swappable": self.swappable, "undone": self.plan is UNDONE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Part.__init__(self, state["planner"], UNDONE if state["undone"] else _UNPLANNED)
        self.swappable = state["swappable"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        twin = memo[id(self)] = Part(self.planner, self.plan)
        twin.swappable = copy.deepcopy(self.swappable, memo)
        return twin

    def current(self, module: Any) -> Plan:
        if not self.plan.holds(module):
            self._plan_again(module)
        return self.plan

    @torch.compiler.disable  # After a graph break, it would try to compile the tracer.
    def _plan_again(self, module: Any) -> None:
        if (plan := self.planner.known(module)) is None:
            self._proofs += 1
            plan = self.planner.prove(module) if self._proofs <= MAX_PROOFS else _RESTLESS
        self.plan = plan


def run(part: Part, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        plan = part.plan
        if plan.proof is None or not plan.holds(module):
            return own_forward(module, *args, **kwargs)
        plan.compiled.set()
        return plan.proof.forward(module, *args, **kwargs)
    if compat.is_tracing():  # A TorchScript graph is for running where opforge is not.
        return own_forward(module, *args, **kwargs)
    if part.swappable:
        hub.reinstall(part.swappable)
    plan = part.plan
    if (proof := (plan if plan.holds(module) else part.current(module)).proof) is None:
        return own_forward(module, *args, **kwargs)
    part.ran = True
    return proof.forward(module, *args, **kwargs)


vars(run)["opforge_forward"] = True


@functools.cache
def _run_for(cls: type) -> FunctionType:
    """torch.compile limits the graphs of each code object, so each class has a copy of its own."""
    twin = FunctionType(run.__code__.replace(), globals())
    vars(twin).update(vars(run))
    return twin


def forward_for(part: Part, module: Any) -> "Forward":
    return Forward(_run_for(module.__class__), part, module)


class Forward(functools.partial[Any]):
    """run, for one part and module. Unlike a closure or a bound method, it can be pickled."""

    def __reduce__(self) -> Any:
        return forward_for, self.args

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.args[1]
        return inspect.signature(MethodType(type(module).forward, module))

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __self__(self) -> Any:
        return self.args[1]

    @property
    def __func__(self) -> Any:
        """Without it, mixed precision wraps a closure, and a deep copy runs the original."""
        function, (part, module) = self.func, self.args

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function(part, module, *args, **kwargs)

        vars(forward).update(__signature__=inspect.signature(type(module).forward), part=part)
        return forward


def part_of(forward: Any) -> Part | None:
    """If this is our forward, or the method that mixed precision leaves when it is removed."""
    if type(forward) is Forward:
        return forward.args[0]  # type: ignore[no-any-return]
    if isinstance(forward, MethodType) and getattr(forward, "__globals__", None) is globals():
        return getattr(forward, "part", None)
    return None


def leads_to(forward: Any, part: Part, module: Any, depth: int = 8) -> bool:
    """Whether a wrapper holds this part's forward, and so presumably calls it."""
    if part_of(forward) is part or forward is part:
        return True
    return depth > 0 and any(
        leads_to(each, part, module, depth - 1) for each in _held(forward, module)
    )


def _held(function: Any, module: Any) -> Iterator[Any]:
    if isinstance(function, MethodType):
        yield function.__func__
    elif isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif isinstance(function, FunctionType):
        yield from function.__defaults__ or ()
        yield from origins.closed_over(function).values()
        for name, *_ in global_chains(function.__code__):
            if isinstance(value := function.__globals__.get(name), Forward | MethodType):
                yield value
        yield from (
            vars(module).get(name) for name in function.__code__.co_names if name != "forward"
        )
    elif callable(function) and not isinstance(function, type | torch.nn.Module):
        yield from getattr(function, "__dict__", {}).values()
