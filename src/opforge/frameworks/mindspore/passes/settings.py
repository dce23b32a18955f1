"""Reads [tool.opforge.plugins]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from opforge.errors import Error, suggestion
from opforge.project.model import Project
from opforge.tables import Words, check_table, example, read_table

PASS_KINDS = ("pattern", "full-graph")


def _kind(text: str) -> str:
    if text not in PASS_KINDS:
        raise ValueError(f"has the unknown kind {text!r}; {suggestion(text, PASS_KINDS)}")
    return text


def _range(text: str) -> str:
    try:
        return str(SpecifierSet(text))
    except InvalidSpecifier:
        raise ValueError("is not a range of versions") from None


@dataclass(frozen=True)
class Plugin:
    """Paths are as they were written, and start at the folder of pyproject.toml."""

    name: str
    passes: Mapping[str, Annotated[str, _kind]] = example('{ FoldAddNeg = "pattern" }')
    """Each pass's kind, in the order in which they are registered."""
    mindspore: Annotated[str, _range] = example('">=2.9,<2.11"', default=">=2.9")
    optional: bool = example("true", default=False)
    sources: Words = ()
    cmake: str | None = None
    flags: Words = ()
    include: Words = ()


def read_plugins(project: Project) -> dict[str, Plugin]:
    tables = check_table(project.settings.sections.get("plugins", {}), "[tool.opforge.plugins]")
    return {name: _read(name, table) for name, table in tables.items()}


def _read(name: str, table: Any) -> Plugin:
    where = f"[tool.opforge.plugins.{name}]"
    plugin = read_table(Plugin, table, where, name=name)
    if not (name.isascii() and name.replace("-", "_").isidentifier()):
        raise Error(f"{name!r} cannot be a plugin's name", needs="letters, digits, - and _")
    if bool(plugin.sources) == (plugin.cmake is not None):
        raise Error(
            f"{where} must say how it is built, in one way",
            needs='sources = ["passes/*.cc"], or cmake = "passes"',
        )
    if not plugin.passes:
        raise Error(f"{where} must name its passes", needs='passes = { FoldAddNeg = "pattern" }')
    return plugin
