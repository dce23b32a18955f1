"""What verify is asked and what it reports, in terms that need no framework."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

CONTRACT = "contract"
"""Stands for an implementation where the fault is in op.py, or in running its samples."""


@dataclass
class Result:
    op: str
    impl: str
    ok: bool = True
    detail: str = ""
    """What went wrong, or what could not be checked."""
    calls: int = 0
    declined: list[str] = field(default_factory=list)
    skipped: bool = False
    variants: int = 0
    """The calls on variants of the samples, which are not among `calls`."""

    def fail(self, detail: str) -> None:
        self.ok, self.detail = False, detail


@dataclass(frozen=True)
class Request:
    project: Path | None
    device: str | None
    operators: tuple[str, ...]
    expectations: tuple[tuple[str, str], ...]
    finished: int = 0
    """How many of its tasks an earlier process finished."""
    crashed: tuple[Result, ...] = ()
    """What has crashed in the next one."""


class Step(NamedTuple):
    """What is about to run, and so is to blame if the process dies."""

    result: Result
    where: str
    """The sample and the layout."""


Watcher = Callable[[Step], None]


class DeviceLost(Exception):
    """A kernel left the device unusable, as an illegal address does. Only a new process helps."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"{result.op} {result.impl}: {result.detail}")
        self.result = result
