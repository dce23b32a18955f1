"""Which loop a generate call ran, and why."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Generation:
    path: Literal["fused", "stock"]
    reason: str | None = None
    """Why the stock loop ran."""


class Log:
    """Shared by a report and the models that it covers."""

    last: Generation | None = None


class Unserved(Exception):
    """The stock loop must run this call. It is raised before anything of the caller's changes."""
