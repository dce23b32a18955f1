"""What an author says about how near to the reference an output must be."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from opforge.errors import Error, check_known


@dataclass(frozen=True)
class Tolerance:
    """An error of atol + rtol * |exact|, allowed on top of rounding."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise Error(f"{name} must be a finite number that is not negative, not {value!r}")


@dataclass(frozen=True)
class Check:
    """A function that judges an output, in place of the default comparison."""

    function: Callable[..., Any]
    uses: tuple[str, ...]
    """Its parameters after the first two: the arguments and outputs that it asks for."""


def gradient_of(argument: str) -> str:
    """What a tolerance or a check calls an argument's gradient."""
    return f"grad_{argument}"


def read_check(function: Callable[..., Any], available: Collection[str]) -> Check:
    names = tuple(inspect.signature(function).parameters)
    if len(names) < 2:
        raise Error(
            f"the check {function.__name__} has too few parameters",
            needs="(got, expected), then any arguments or outputs by name",
        )
    problem = f"the check {function.__name__}: {{}} is not an argument or an output"
    check_known(names[2:], available, problem)
    return Check(function, names[2:])
