"""The policy and the open traces of the current thread or task."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from opforge.runtime.policy import Policy
from opforge.runtime.settings import environment_policy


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
by_thread: dict[int, Scope] = {}
"""The scope that each thread entered last, for a framework that compiles on threads of its own."""


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    by_thread[thread := threading.get_ident()] = scope
    try:
        yield
    finally:
        current.reset(token)
        by_thread[thread] = current.get()
        if token.old_value is token.MISSING:
            del by_thread[thread]


def resumed(forward: Scope) -> contextlib.AbstractContextManager[None]:
    """A forward call's scope, for its backward pass. Traces that are open now see that too."""
    if forward is current.get():
        return contextlib.nullcontext()
    traces = {id(calls): calls for calls in (*forward.traces, *current.get().traces)}
    return entered(forward._replace(traces=tuple(traces.values())))


def following(policy: Policy) -> contextlib.AbstractContextManager[None]:
    return entered(Scope(policy.key, current.get().traces, policy))


@contextlib.contextmanager
def trace() -> Iterator[list[Record]]:
    calls: list[Record] = []
    outer = current.get()
    with entered(outer._replace(traces=(*outer.traces, calls))):
        yield calls
