"""Reads a table of TOML or JSON into a dataclass, whose annotations are its schema."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from opforge.errors import Error, suggestion

_T = TypeVar("_T")


def _filled(text: str) -> str:
    if not text:
        raise ValueError
    return text


Words = tuple[Annotated[str, _filled], ...]
"""Annotated[T, function] passes a value through the function, which may raise ValueError."""
OneOrMore = Annotated[tuple[str, ...], tuple]
"""A list of strings, for which one string may stand."""

_DESCRIPTIONS = {
    str: "a string",
    str | None: "a string",
    int: "a whole number",
    bool: "true or false",
    OneOrMore: "a string, or a list of strings",
}


def example(text: str, **options: Any) -> Any:
    """A dataclass field, with what an error shows as needed."""
    return dataclasses.field(metadata={"example": text}, **options)


def check_table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"{where} must be a table", found=repr(value))
    return value


def read_table(
    kind: type[_T], table: Any, where: str, others: Collection[str] | None = (), **given: Any
) -> _T:
    """`given` are the fields that no table may set, and `others` the keys that the caller reads.

    People write - for _ in keys. With `others=None`, a program wrote the table: its keys are the
    fields' names, and any that a later version added are passed over.
    """
    declared = (each for each in dataclasses.fields(kind) if each.name not in given)  # type: ignore[arg-type]
    fields = {each.name.replace("_", "_" if others is None else "-"): each for each in declared}
    for key in check_table(table, where):
        if others is not None and key not in fields and key not in others:
            raise Error(f"{key!r} is not a key of {where}", fix=suggestion(key, [*fields, *others]))
    for key, field in fields.items():
        shown = f"{key} = {field.metadata['example']}" if field.metadata else ""
        if key in table:
            try:
                given[field.name] = _convert(table[key], field.type, f"{key} under {where}", others)
            except ValueError as error:
                problem = str(error) or f"is not {_describe(field.type)}"
                found = f"{table[key]!r:.200}"
                raise Error(f"{key} under {where} {problem}", needs=shown, found=found) from None
        elif field.default is field.default_factory:  # Both are missing.
            raise Error(f"{where} lacks the key {key!r}", needs=shown)
    return kind(**given)


def _convert(value: Any, kind: Any, where: str, others: Collection[str] | None) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if kind == OneOrMore and isinstance(value, str):
        value = [value]
    if origin is Annotated:
        return inner[1](_convert(value, inner[0], where, others))
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(item, inner[0], where, others) for item in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: _convert(item, inner[1], where, others) for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return read_table(kind, value, where, others)  # type: ignore[arg-type]
    if kind in (str, str | None, Path) and isinstance(value, str) and "\0" not in value:
        return Path(_filled(value)) if kind is Path else value
    if kind is Any or (kind in (int, bool) and type(value) is kind):
        return value
    raise ValueError


def _describe(kind: Any) -> str:
    if kind in _DESCRIPTIONS or get_origin(kind) is None:
        return _DESCRIPTIONS.get(kind, "a string" if kind is Path else "a table")
    item = _describe(get_args(kind)[get_origin(kind) is Mapping])
    if get_origin(kind) is Annotated:
        return item
    container = "a table" if get_origin(kind) is Mapping else "a list"
    return (
        f"{container} of strings" if item == "a string" else f"{container} of which each is {item}"
    )
