"""Which backward rules a call runs, and what it keeps for them. Every framework asks here."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opforge.contract.backward import Rule, gradient_names
from opforge.contract.operator import Contract


class Backward:
    """The backward pass of the calls that need the gradients of the same arguments."""

    def __init__(self, contract: Contract, needs: Collection[str], by_reference: bool) -> None:
        """by_reference: whether the framework differentiates the reference where no rule is."""
        self.needs = frozenset(needs)
        self.rules: list[Rule] = [r for r in contract.rules if not self.needs.isdisjoint(r.targets)]
        ruled = {target for rule in self.rules for target in rule.targets}
        self.unruled = [name for name in contract.names if name in self.needs - ruled]
        used = {name for rule in self.rules for name in rule.uses}
        if self.unruled and by_reference:
            used.update(contract.names)
        self.kept = {n: i for i, n in enumerate(contract.names + contract.outputs) if n in used}
        """What the forward pass must keep, each with its index among arguments and outputs."""
        self._grad_names = gradient_names(contract.returned)

    def run(self, ops: Any, kept: Mapping[str, Any], grads: Sequence[Any]) -> dict[str, Any]:
        """The gradients that rules give. `grads` are those of the outputs, in order."""
        available = dict(zip(self._grad_names, grads, strict=False), ops=ops, needs=self.needs)
        available.update(kept)
        gradients: dict[str, Any] = {}
        for rule in self.rules:
            gradients |= rule.apply(available)
        return gradients
