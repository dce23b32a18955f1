"""require(), for plain and symbolic conditions."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

symbolic_check: ContextVar[Callable[[Any], bool]] = ContextVar("symbolic_check", default=bool)
"""Set while a framework traces: records that a condition must hold, and says whether it can."""


class Unmet(Exception):
    """A failed require(). The contract turns it into an error that shows the arguments."""


def require(condition: Any, message: str) -> None:
    """Refuse the call unless the condition holds.

    Join conditions on sizes with & and |, or require each on its own: `and` and `or` make a
    tracer decide them early.
    """
    if condition is not True and (condition is False or not symbolic_check.get()(condition)):
        raise Unmet(message)
