"""Chooses the implementation for one call, and keeps the reason why each other lost."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opforge.errors import Error
from opforge.runtime import _caller
from opforge.runtime.adapter import Call, Device, Prepared
from opforge.runtime.implementations import Implementation, Native
from opforge.runtime.kernel import Kernel
from opforge.runtime.policy import Policy, matches
from opforge.runtime.registry import Operator
from opforge.runtime.settings import size_plan_cache

MAX_LOGGED_REASONS = 32
"""For each operator. Reasons may quote sizes, so there can be no end of different ones."""

_log = logging.getLogger("opforge")
_logged: dict[tuple[str, str], set[str]] = {}


class Choice(NamedTuple):
    impl: str | None
    """The id of what would run, or None if the call would raise."""
    rejected: dict[str, str]
    """Why each other implementation lost."""


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    capacity: int


def cache_info() -> CacheInfo:
    """How the plan cache has fared in this process."""
    size_plan_cache()
    return CacheInfo(*_caller.cache_info())


def select(operator: Operator, call: Call, policy: Policy) -> tuple[Implementation, Prepared]:
    """What is to run. Falling back to the reference is logged, and finding nothing raises."""
    winner, declined = _search(operator, call, policy)
    if winner is None:
        rejected = _reasons(operator, call, policy, None, declined)
        first = policy.order(operator.folder)[0]
        subject = "no implementation can"
        if policy.strict:
            subject = f"the policy is strict, and its first choice, {first}, cannot"
        raise Error(
            f"{operator.name}: {subject} take this call",
            needs=operator.folder.contract.describe(call.values),
            found="\n".join(f"{name}: {reason}" for name, reason in rejected.items())
            or f"no implementation in {operator.folder.path}",
            fix="change the policy, or add an implementation",
        )
    if declined and winner[0].kind == "reference":
        _log_fallback(operator, declined)
    return winner


def kernels(
    operator: Operator, call: Call, policy: Policy, sizes_known: bool = True
) -> dict[str, Kernel]:
    """For a script, which has native code only: the winner, or with open sizes all that may be."""
    if sizes_known:
        return loaded([select(operator, call, policy)[0]], call)
    if not (found := loaded(_candidates(operator, call.device, policy), call)):
        select(operator, call, policy)  # Raises, with every reason.
    return found


def loaded(implementations: Iterable[Implementation], call: Call) -> dict[str, Kernel]:
    """The libraries, by id, of those that have one with every parameter that this call sets."""
    natives = (each for each in implementations if isinstance(each, Native))
    found = {each.id: each.kernel_for(call.device.arch, call.values) for each in natives}
    return {impl: kernel for impl, kernel in found.items() if isinstance(kernel, Kernel)}


def explain(operator: Operator, call: Call, policy: Policy) -> Choice:
    winner, declined = _search(operator, call, policy)
    chosen = winner[0] if winner else None
    return Choice(chosen.id if chosen else None, _reasons(operator, call, policy, chosen, declined))


def _reasons(
    operator: Operator,
    call: Call,
    policy: Policy,
    chosen: Implementation | None,
    declined: dict[str, str],
) -> dict[str, str]:
    order = policy.order(operator.folder)

    def why_not_asked(candidate: Implementation) -> str:
        if reason := candidate.why_not_on(call.device) or policy.why_barred(candidate):
            return reason
        if not any(matches(candidate, choice) for choice in order):
            return f"is not in the policy's order for {operator.name}: {', '.join(order)}"
        if chosen is None:
            return "is not the first choice, and the policy is strict"
        return f"ranks after {chosen.id}"

    losers = (each for each in operator.implementations() if each is not chosen)
    return {each.id: declined.get(each.id) or why_not_asked(each) for each in losers}


def _search(
    operator: Operator, call: Call, policy: Policy
) -> tuple[tuple[Implementation, Prepared] | None, dict[str, str]]:
    """The winner, and the reasons of those that were asked before it."""
    declined: dict[str, str] = {}
    for candidate in _candidates(operator, call.device, policy):
        answer = candidate.prepare(call)
        if not isinstance(answer, str):
            return (candidate, answer), declined
        declined[candidate.id] = answer
    return None, declined


def _candidates(operator: Operator, device: Device, policy: Policy) -> Iterator[Implementation]:
    """Those that may be asked, in the policy's order."""
    order, known = policy.order(operator.folder), operator.implementations()
    wanted = order[:1] if policy.strict else order
    for each in dict.fromkeys(each for choice in wanted for each in known if matches(each, choice)):
        if not (each.why_not_on(device) or policy.why_barred(each)):
            yield each


def _log_fallback(operator: Operator, declined: dict[str, str]) -> None:
    reasons = "; ".join(f"{name}: {' '.join(reason.split())}" for name, reason in declined.items())
    seen = _logged.setdefault((operator.package, operator.name), set())
    if reasons not in seen and len(seen) < MAX_LOGGED_REASONS:
        seen.add(reasons)
        last = "; further reasons will not be logged" if len(seen) == MAX_LOGGED_REASONS else ""
        _log.warning("opforge: %s runs its reference (%s)%s", operator.name, reasons, last)
