"""Reads an operator's parameters and outputs from its function's annotations."""

import enum
import inspect
import numbers
import traceback
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from opforge.contract.dtypes import BY_NAME, DType, int64
from opforge.contract.tensor import Tensor
from opforge.errors import Error

_T = TypeVar("_T")
_OVERWRITTEN = "overwritten"
_LAUNCH_ONLY = "launch only"
_SEED = "seed"

Overwritten = Annotated[_T, _OVERWRITTEN]
"""Overwritten[Tensor] or Overwritten[list[Tensor]] is an argument that the operator writes into."""

LaunchOnly = Annotated[_T, _LAUNCH_ONLY]
"""LaunchOnly[int] is a scalar that plans cannot see, so that each new value is no cache miss."""

Seed = Annotated[Tensor | None, _SEED, int64]
"""Two int64 on the device: Philox's seed and offset. With `seed: Seed = None`, a call that leaves
it out gets one from the framework's generator."""

SEED_SHAPE = (2,)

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
    FLOATS = 8
    TENSORS = 9


_TYPES: dict[Kind, tuple[Any, ...]] = {
    Kind.TENSOR: ("Tensor", Tensor),
    Kind.TENSORS: ("list[Tensor]", list[Tensor], Sequence[Tensor], tuple[Tensor, ...]),
    Kind.INT: ("int", int),
    Kind.INTS: ("list[int]", list[int], Sequence[int], tuple[int, ...]),
    Kind.FLOAT: ("float", float),
    Kind.FLOATS: ("list[float]", list[float], Sequence[float], tuple[float, ...]),
    Kind.BOOL: ("bool", bool),
    Kind.STRING: ("str", str),
    Kind.DTYPE: ("DType", DType),
}
"""Each kind's name in signatures and messages, and then the annotations that declare it."""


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
    seed: bool = False
    """To an engine a seed is a tensor like any other, and is never absent."""

    @property
    def drawn(self) -> bool:
        """Whether it is a seed that the front end draws when the caller gives None."""
        return self.seed and self.default is None

    @property
    def holds_tensors(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.TENSORS)

    @property
    def type_name(self) -> str:
        return "Seed" if self.seed else _TYPES[self.kind][0] + " | None" * self.optional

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
        return (
            repr(given) == repr(default)
            if self.kind in (Kind.FLOAT, Kind.FLOATS)
            else bool(given == default)
        )

    def plain(self, value: Any) -> Any:
        """Any argument but a tensor, as the plain Python type of its kind; else a TypeError."""
        if value is None and self.optional:
            return None
        if self.kind is Kind.FLOAT:
            return _plain_float(value)
        if self.kind is Kind.INT:
            return _plain_int(value)
        if self.kind in (Kind.INTS, Kind.FLOATS):
            if isinstance(value, list | tuple | range):
                return list(map(_plain_int if self.kind is Kind.INTS else _plain_float, value))
        elif self.kind is Kind.BOOL:
            if isinstance(value, bool):
                return value
        elif self.kind is Kind.DTYPE:
            if isinstance(value, DType) and value.name in BY_NAME:
                return value
        elif self.kind is Kind.STRING and isinstance(value, str):
            return value
        raise TypeError


def _plain_float(value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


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


def annotation_advice(error: Exception) -> str:
    """For Annotated[Tensor, [a, b]] | None, which older releases of Python refuse by themselves."""
    frames = traceback.extract_tb(error.__traceback__)
    if not (frames and frames[-1].filename == typing.__file__ and "unhashable" in str(error)):
        return ""
    return (
        "write Annotated[Tensor | None, [a, b]] or Annotated[Tensor, a, b] | None, "
        "since this Python cannot take a list of dtypes to the left of |"
    )


def read_signature(function: Callable[..., Any]) -> tuple[tuple[Parameter, ...], list[bool]]:
    """The function's parameters, and for each output whether it may be None."""
    # Given the function itself, Python 3.10 makes a parameter optional if its default is None.
    bare = types.SimpleNamespace(__annotations__=getattr(function, "__annotations__", {}))
    names = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        hints = typing.get_type_hints(bare, names, include_extras=True)
    except TypeError as error:  # From annotations that Python kept as text.
        raise Error(
            f"cannot read the annotations of {function.__name__}",
            found=f"TypeError: {error}",
            fix=annotation_advice(error),
        ) from error
    parameters = tuple(
        _read_parameter(function.__name__, declared, hints.get(name))
        for name, declared in inspect.signature(function).parameters.items()
    )
    returns = hints.get("return")
    if returns is type(None):
        return parameters, []
    items = typing.get_args(returns)
    several = typing.get_origin(returns) is tuple and len(items) > 1
    outputs = [_unwrap(item) for item in (items if several else [returns])]
    if all(base is Tensor and not marks for base, _, marks in outputs):
        return parameters, [optional for _, optional, _ in outputs]
    problem = "returns what no kernel can give" if returns else "does not say what it returns"
    raise Error(
        f"{function.__name__} {problem}",
        needs="-> Tensor, -> tuple[Tensor, Tensor | None] and so on, or -> None",
        found=f"-> {returns}" if returns else "no annotation",
    )


def _read_parameter(operator: str, declared: inspect.Parameter, hint: Any) -> Parameter:
    base, optional, marks = _unwrap(hint)
    kind = next((kind for kind, (_, *hints) in _TYPES.items() if base in hints), None)
    if kind is None or declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
        raise Error(
            f"{operator}: parameter {declared.name!r} has no type that a kernel can take",
            needs=f"one of {', '.join(row[0] for row in _TYPES.values())}, with or without | None",
            found=str(declared),
        )
    parameter = Parameter(
        name=declared.name,
        kind=kind,
        optional=optional and _SEED not in marks,
        overwritten=_OVERWRITTEN in marks,
        launch_only=_LAUNCH_ONLY in marks,
        dtypes=_dtypes_among(marks),
        default=declared.default,
        keyword_only=declared.kind is declared.KEYWORD_ONLY,
        seed=_SEED in marks,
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
    if parameter.holds_tensors and parameter.launch_only:
        return "is a tensor, so it cannot be LaunchOnly"
    if parameter.seed and parameter.overwritten:
        return "is a Seed, so it cannot be Overwritten"
    if not parameter.holds_tensors and (parameter.overwritten or parameter.dtypes):
        return "is not a tensor, so it can neither be Overwritten nor have a dtype"
    if not all(isinstance(dtype, DType) for dtype in parameter.dtypes):
        return "needs opforge's own dtypes, such as Annotated[Tensor, float32, bfloat16]"
    if parameter.kind is Kind.DTYPE and parameter.launch_only:
        return "is a DType, which plans must see, so it cannot be LaunchOnly"
    if parameter.default is not NO_DEFAULT and not parameter.drawn:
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
