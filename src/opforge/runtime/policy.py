"""A policy, and how it ranks an operator's implementations."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from opforge.project.model import OperatorFolder
from opforge.runtime.implementations import Implementation

KINDS = ("vendor", "portable", "reference")


@dataclass(frozen=True)
class Policy:
    """Every name in it is checked and in lower case."""

    prefer: tuple[str, ...] = ()
    per_op: tuple[tuple[str, tuple[str, ...]], ...] = ()
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    strict: bool = False

    @cached_property
    def key(self) -> bytes:
        """Equal for equal policies, so that entering a block again finds its plans again."""
        return repr([getattr(self, field.name) for field in fields(self)]).encode()

    def order(self, folder: OperatorFolder) -> tuple[str, ...]:
        """The kinds and ids to try. A backward operator with no entry follows its forward one."""
        if order := self._entry(folder.project.package, folder.name):
            return order
        forward = folder.contract.backward_of if self.per_op else None
        if forward and (order := self._entry(folder.project.package, forward)):
            # A plugin may supply only the forward pass, so each id is followed by its kind.
            widened = (each for choice in order for each in (choice, choice.split(".")[0]))
            return tuple(dict.fromkeys(widened))
        return (*self.prefer, *KINDS)

    def _entry(self, package: str, name: str) -> tuple[str, ...] | None:
        orders = dict(self.per_op)
        return orders.get(f"{package}::{name}".lower()) or orders.get(name.lower())

    def why_no_derivative(self, reference: Implementation) -> str | None:
        """Why a framework may not differentiate the reference, where there is no rule to use."""
        if self.strict and not matches(reference, self.order(reference.folder)[0]):
            return "the policy is strict, and the reference is not its first choice"
        return self.why_barred(reference)

    def why_barred(self, implementation: Implementation) -> str | None:
        if denied := _naming(implementation, self.deny):
            return f"the policy denies {denied}"
        # Platforms choose among vendors' kernels. Once an id is named, the list is exhaustive.
        covered = implementation.kind == "vendor" or any("." in name for name in self.allow)
        if self.allow and covered and not _naming(implementation, self.allow):
            return f"the policy allows only {', '.join(self.allow)}"
        return None


def matches(implementation: Implementation, choice: str) -> bool:
    return choice in (implementation.kind, implementation.id)


def _naming(implementation: Implementation, names: Sequence[str]) -> str | None:
    for name in names:
        if name == implementation.id or ("." not in name and name in implementation.platform_names):
            return name
    return None
