"""Reads an operator's parameters and outputs from its function's annotations."""

import enum
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from opforge.contract.dtypes import BY_NAME, DType
from opforge.contract.tensor import Tensor
from opforge.errors import Error

_T = TypeVar("_T")
_OVERWRITTEN = "overwritten"
_LAUNCH_ONLY = "launch only"

Overwritten = Annotated[_T, _OVERWRITTEN]
"""Overwritten[Tensor] is an argument that the operator writes into."""

LaunchOnly = Annotated[_T, _LAUNCH_ONLY]
"""LaunchOnly[int] is a scalar that plans cannot see, so that each new value is no cache miss."""

NO_DEFAULT = inspect.Parameter.empty


class Kind(enum.IntEnum):
    """Numbered as in abi.h."""

    TENSOR = 1
    INT = 2
    FLOAT = 3
    BOOL = 4
    STRING = 5
    INTS = 6
    DTYPE = 7


_KINDS: dict[Any, Kind] = {
    Tensor: Kind.TENSOR,
    int: Kind.INT,
    float: Kind.FLOAT,
    bool: Kind.BOOL,
    str: Kind.STRING,
    list[int]: Kind.INTS,
    Sequence[int]: Kind.INTS,
    tuple[int, ...]: Kind.INTS,
    DType: Kind.DTYPE,
}
_SPELLINGS = dict(
    zip(Kind, ("Tensor", "int", "float", "bool", "str", "list[int]", "DType"), strict=True)
)


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    optional: bool
    overwritten: bool
    launch_only: bool
    dtypes: tuple[DType, ...]
    """A tensor's own dtypes. Empty if it shares the operator's."""
    default: Any
    keyword_only: bool

    @property
    def type_name(self) -> str:
        return _SPELLINGS[self.kind] + (" | None" if self.optional else "")

    def __str__(self) -> str:
        marks = "overwritten " * self.overwritten + "launch-only " * self.launch_only
        return f"{self.name}: {marks}{self.type_name}"

    def is_default(self, value: Any) -> bool:
        if self.kind is Kind.DTYPE:  # A framework's dtypes have the same names.
            return str(value).rpartition(".")[2] == str(self.default)
        try:
            given, default = self.plain(value), self.plain(self.default)
        except (TypeError, OverflowError):  # A tensor, a symbol, or no default at all.
            return False
        # Equality would take -0.0 for 0.0, and never a NaN for itself.
        return repr(given) == repr(default) if self.kind is Kind.FLOAT else bool(given == default)

    def plain(self, value: Any) -> Any:
        """Any argument but a tensor, as the plain Python type of its kind; else a TypeError."""
        if value is None and self.optional:
            return None
        if self.kind is Kind.FLOAT:
            if type(value) is float:
                return value
            if isinstance(value, numbers.Real) and not isinstance(value, bool):
                return float(value)
        elif self.kind is Kind.INT:
            return _plain_int(value)
        elif self.kind is Kind.INTS:
            if isinstance(value, list | tuple | range):
                return [_plain_int(item) for item in value]
        elif self.kind is Kind.BOOL:
            if isinstance(value, bool):
                return value
        elif self.kind is Kind.DTYPE:
            if isinstance(value, DType) and value.name in BY_NAME:
                return value
        elif self.kind is Kind.STRING and isinstance(value, str):
            return value
        raise TypeError


def _plain_int(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError
    if not -(2**63) <= int(value) < 2**63:
        raise OverflowError
    return int(value)


def unused_prefix(names: Sequence[str]) -> str:
    """For the variables of generated Python that stand beside these names."""
    prefix = "_opforge_"
    while any(name.startswith(prefix) for name in names):
        prefix += "x_"
    return prefix


def read_signature(function: Callable[..., Any]) -> tuple[tuple[Parameter, ...], int]:
    """The function's parameters, and how many outputs it has."""
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = tuple(
        _read_parameter(function.__name__, declared, hints.get(name))
        for name, declared in inspect.signature(function).parameters.items()
    )
    returns = hints.get("return")
    if returns is type(None):
        return parameters, 0
    if returns is Tensor:
        return parameters, 1
    items = typing.get_args(returns)
    if typing.get_origin(returns) is tuple and len(items) > 1 and set(items) == {Tensor}:
        return parameters, len(items)
    raise Error(
        f"{function.__name__} does not say what it returns",
        needs="-> Tensor, -> tuple[Tensor, Tensor] and so on, or -> None",
        found=f"-> {returns}" if returns else "no annotation",
    )


def _read_parameter(operator: str, declared: inspect.Parameter, hint: Any) -> Parameter:
    base, optional, marks = _unwrap(hint)
    kind = next((kind for known, kind in _KINDS.items() if known == base), None)  # Unhashable too.
    if kind is None or declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
        raise Error(
            f"{operator}: parameter {declared.name!r} has no type that a kernel can take",
            needs=f"one of {', '.join(_SPELLINGS.values())}, with or without | None",
            found=str(declared),
        )
    parameter = Parameter(
        name=declared.name,
        kind=kind,
        optional=optional,
        overwritten=_OVERWRITTEN in marks,
        launch_only=_LAUNCH_ONLY in marks,
        dtypes=_dtypes_among(marks),
        default=declared.default,
        keyword_only=declared.kind is declared.KEYWORD_ONLY,
    )
    if problem := _problem(parameter):
        raise Error(f"{operator}: parameter {declared.name!r} {problem}")
    return parameter


def _dtypes_among(marks: Sequence[Any]) -> tuple[Any, ...]:
    """Other tools may have left marks of their own, such as a description."""
    dtypes: list[Any] = []
    for mark in marks:
        if isinstance(mark, DType):
            dtypes.append(mark)
        elif isinstance(mark, tuple | list):
            dtypes += mark
        elif isinstance(mark, set | frozenset):
            dtypes += sorted(mark, key=str)
    return tuple(dtypes)


def _problem(parameter: Parameter) -> str | None:
    if parameter.kind is Kind.TENSOR and parameter.launch_only:
        return "is a tensor, so it cannot be LaunchOnly"
    if parameter.kind is not Kind.TENSOR and (parameter.overwritten or parameter.dtypes):
        return "is not a tensor, so it can neither be Overwritten nor have a dtype"
    if not all(isinstance(dtype, DType) for dtype in parameter.dtypes):
        return "needs opforge's own dtypes, such as Annotated[Tensor, float32, bfloat16]"
    if parameter.kind is Kind.DTYPE and parameter.launch_only:
        return "is a DType, which plans must see, so it cannot be LaunchOnly"
    if parameter.default is not NO_DEFAULT:
        try:
            parameter.plain(parameter.default)
        except (TypeError, OverflowError):
            return f"is declared as {parameter.type_name} but defaults to {parameter.default!r}"
    return None


def _unwrap(hint: Any) -> tuple[Any, bool, tuple[Any, ...]]:
    """A hint's plain type, whether it allows None, and its Annotated marks, however they nest."""
    origin, items = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        base, optional, marks = _unwrap(items[0])
        return base, optional, (*marks, *items[1:])
    if origin in (typing.Union, types.UnionType) and len(items) == 2 and type(None) in items:
        base, _, marks = _unwrap(next(item for item in items if item is not type(None)))
        return base, True, marks
    return hint, False, ()
