"""Reads [tool.opforge.plugins]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from opforge.errors import Error, suggestion
from opforge.project.model import Project
from opforge.project.settings import check_keys, strings

PASS_KINDS = ("pattern", "full-graph")
_KEYS = ("sources", "cmake", "passes", "mindspore", "optional", "flags", "include")


@dataclass(frozen=True)
class Plugin:
    """Paths are as they were written, and start at the folder of pyproject.toml."""

    name: str
    passes: Mapping[str, str]
    """Each pass's kind, in the order in which they are registered."""
    versions: SpecifierSet
    optional: bool
    sources: tuple[str, ...]
    cmake: str | None
    flags: tuple[str, ...]
    include: tuple[str, ...]


def read_plugins(project: Project) -> dict[str, Plugin]:
    tables = project.settings.sections.get("plugins", {})
    if not isinstance(tables, dict):
        raise Error("[tool.opforge.plugins] must hold one table a plugin", found=repr(tables))
    return {name: _read(name, table) for name, table in tables.items()}


def _read(name: str, table: Any) -> Plugin:
    where = f"[tool.opforge.plugins.{name}]"
    check_keys(table, _KEYS, where)
    if not (name.isascii() and name.replace("-", "_").isidentifier()):
        raise Error(f"{name!r} cannot be a plugin's name", needs="letters, digits, - and _")
    for key, kind, example in (
        ("cmake", str, '"passes"'),
        ("mindspore", str, '">=2.9,<2.11"'),
        ("optional", bool, "true"),
    ):
        if key in table and not isinstance(table[key], kind):
            raise Error(
                f"{key} under {where} has the wrong type",
                needs=f"{key} = {example}",
                found=repr(table[key]),
            )
    sources = strings(table, "sources", where)
    if bool(sources) == ("cmake" in table):
        raise Error(
            f"{where} must say how it is built, in one way",
            needs='sources = ["passes/*.cc"], or cmake = "passes"',
        )
    return Plugin(
        name=name,
        passes=_passes(table.get("passes"), where),
        versions=_versions(table.get("mindspore", ">=2.9"), where),
        optional=table.get("optional", False),
        sources=sources,
        cmake=table.get("cmake"),
        flags=strings(table, "flags", where),
        include=strings(table, "include", where),
    )


def _passes(table: Any, where: str) -> dict[str, str]:
    if not isinstance(table, dict) or not table:
        raise Error(
            f"{where} must name its passes",
            needs='passes = { FoldAddNeg = "pattern", DuplicateMarked = "full-graph" }',
        )
    for name, kind in table.items():
        if kind not in PASS_KINDS:
            raise Error(
                f"the pass {name} under {where} has the unknown kind {kind!r}",
                fix=suggestion(str(kind), PASS_KINDS),
            )
    return table


def _versions(text: str, where: str) -> SpecifierSet:
    try:
        return SpecifierSet(text, prereleases=True)
    except InvalidSpecifier:
        raise Error(
            f"mindspore under {where} is not a range of versions",
            needs='mindspore = ">=2.9,<2.11"',
            found=repr(text),
        ) from None
