"""The policy and the open traces of the current thread or task."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from opforge.runtime.policy import Policy
from opforge.runtime.settings import Names, amended, environment_policy


class Record(NamedTuple):
    """One call that ran to its end."""

    op: str
    package: str
    impl: str


class Scope(NamedTuple):
    """The compiled caller reads the first two fields by position."""

    policy_key: bytes = b""
    traces: tuple[list[Record], ...] = ()
    own_policy: Policy | None = None

    @property
    def policy(self) -> Policy:
        return self.own_policy or environment_policy()

    def record(self, record: Record) -> None:
        for calls in self.traces:
            calls.append(record)


current: ContextVar[Scope] = ContextVar("opforge_scope", default=Scope())  # noqa: B039 (a tuple)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


def resumed(forward: Scope) -> contextlib.AbstractContextManager[None]:
    """A forward call's scope, for its backward pass. Traces that are open now see that too."""
    traces = {id(calls): calls for calls in (*forward.traces, *current.get().traces)}
    return entered(forward._replace(traces=tuple(traces.values())))


@contextlib.contextmanager
def policy(
    *,
    prefer: Names | None = None,
    per_op: Mapping[str, Names] | str | None = None,
    allow: Names | None = None,
    deny: Names | None = None,
    strict: bool | None = None,
) -> Iterator[None]:
    """Decide which implementations run inside this block, in this thread or task.

    prefer: kinds or ids to try before the default order of vendor, portable, reference.
    per_op: an operator's whole order; what it leaves out never runs.
    allow, deny: platforms or ids.
    strict: the first choice in the order takes the call, or the call raises.

    A setting that is left out keeps the value of the enclosing block or the environment.
    """
    outer = current.get()
    inner = amended(outer.policy, prefer, per_op, allow, deny, strict)
    with entered(Scope(inner.key, outer.traces, inner)):
        yield


@contextlib.contextmanager
def trace() -> Iterator[list[Record]]:
    """Give a list that gains a record for each call in this block, and in its backward pass."""
    calls: list[Record] = []
    outer = current.get()
    with entered(outer._replace(traces=(*outer.traces, calls))):
        yield calls
