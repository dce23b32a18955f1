"""Finds the plan for a module: one that holds already, or else a new proof."""

import re
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from opforge.models.adapted import prove_adapted
from opforge.models.experts import are_experts, prove_experts
from opforge.models.loss.head import head_name, prove_head
from opforge.models.plans import Plan, Proof
from opforge.models.projections.adapters import is_adapted
from opforge.models.traced import Skipped, prove_callees, prove_forward
from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program
from opforge.models.tracing.trace import following

Prover = Callable[[Program, Any, Collection[str]], Proof]

OPERATORS = frozenset(
    {"add_rms_norm", "layer_norm", "rms_norm", "geglu", "swiglu", "rope", "linear_cross_entropy"}
    | {"grouped_matmul", "moe_permute", "moe_topk", "moe_unpermute", "lora"}
)

_EXPECTED = re.compile(r"(RMS|Layer|^)Norm(Gated)?$|MLP$|DecoderLayer$|Router$|Experts$")
"""Names decide nothing but whether the report mentions a module that is left unchanged."""


class Planner:
    def __init__(self, skip: Collection[str] = ()) -> None:
        self.skip = frozenset(skip)
        self._plans: dict[type, list[Plan]] = {}

    def __reduce__(self) -> Any:
        return Planner, (self.skip,)

    def known(self, module: Any) -> Plan | None:
        return next((p for p in self._plans.get(type(module), ()) if p.holds(module)), None)

    def prove(self, module: Any) -> Plan:
        plan = _prove(module, self.skip)
        self._plans.setdefault(type(module), []).append(plan)
        return plan


def _prove(module: Any, skip: Collection[str]) -> Plan:
    program, forward = Program(), getattr(type(module), "forward", None)  # TorchScript has none.
    program.pin("getattr(type(self), 'forward', None)", forward)
    expected = any(_EXPECTED.search(base.__name__) for base in type(module).__mro__)
    if not isinstance(forward, FunctionType):
        return Plan(program.checker(), None, "its forward is not a Python function", expected)

    provers: tuple[Prover, ...] = (prove_forward, prove_callees)
    if head_name(module):
        provers, expected = (prove_head,), True
    elif are_experts(module):
        provers, expected = (prove_experts,), True
    elif is_adapted(module):
        provers = (prove_adapted,)
    reason = ""
    failed: dict[str, bool] = {}
    for prover in provers:
        try:
            with program.trial() as guards, following():
                proof = prover(program, module, skip)
        except Unproved as error:
            failed |= guards
            if error.args and not reason.startswith("skip"):
                expected |= prover is prove_callees or isinstance(error, Skipped)
                reason = str(error) if isinstance(error, Skipped) else f"it {error}"
        else:
            program.guards |= guards
            return Plan(program.checker(), proof)
    program.guards |= failed
    return Plan(program.checker(), None, reason, expected)
