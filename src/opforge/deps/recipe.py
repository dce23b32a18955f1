"""Reads recipes: where a library may be found, and how it is built."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from string import Template
from typing import Any

from opforge import platforms, toml
from opforge.errors import Error, Unavailable, suggestion
from opforge.tables import OneOrMore, check_table, example, read_table

_SHIPPED = Path(__file__).parent / "recipes"
_PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class Recipe:
    """docs/dependencies.md describes each field."""

    name: str
    library: OneOrMore = ()
    header: str = ""
    include: OneOrMore = ("include",)
    variable: str = ""
    platform: str = ""
    search: OneOrMore = ()
    wheels: OneOrMore = ()
    hint: str = ""
    source: str = ""
    branch: str = "HEAD"
    subfolder: OneOrMore = (".",)
    prefix: OneOrMore = ()
    build: tuple[tuple[str, ...], ...] = example('[["make", "install"]]', default=())
    optional_flags: OneOrMore = ()
    env: Mapping[str, OneOrMore] = example('{ NAME = "text" }', default_factory=dict)
    separators: Mapping[str, str] = example('{ NAME = ";" }', default_factory=dict)

    def variables(self) -> dict[str, str]:
        """What $NAME means in this recipe: the environment, then its own defaults."""
        values = {name: text for name, text in os.environ.items() if text.strip() and name != "SDK"}
        if self.platform and (home := _sdk_home(self.platform)):
            values["SDK"] = str(home)
        for name, defaults in self.env.items():
            if name not in values and (usable := expand(defaults, values)):
                values[name] = usable[0]
        for name in self.separators.keys() & values.keys():
            items = re.findall(r"[^\s,;]+", values[name])
            values[name] = self.separators[name].join(items)
        return values


def expand(templates: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Those of the templates whose variables are all set, filled in."""
    return [
        Template(text).substitute(values)
        for text in templates
        if values.keys() >= variables_in(text)
    ]


def variables_in(template: str) -> set[str]:
    """A stray $ gives an empty name."""
    found = (each for each in Template.pattern.finditer(template) if not each["escaped"])
    return {each["named"] or each["braced"] or "" for each in found}


def find_recipe(name: str, project_recipes: Mapping[str, Any]) -> Recipe:
    """A project's table adds a recipe, or changes keys of the shipped one with its name."""
    tables = check_table(project_recipes, "[tool.opforge.deps]")
    own = {key.lower(): table for key, table in tables.items()}
    shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
    key = name.strip().lower()
    if key not in own and key not in shipped:
        raise Error(f"there is no recipe for {name!r}", fix=suggestion(key, [*own, *shipped]))
    where = f"[tool.opforge.deps.{key}]"
    table = toml.loads(shipped[key].read_text()) if key in shipped else {}
    for setting, value in check_table(own.get(key, {}), where).items():
        both = isinstance(value, dict) and isinstance(table.get(setting), dict)
        table[setting] = table[setting] | value if both else value
    table.setdefault("variable", re.sub(r"\W", "_", key).upper() + "_HOME")
    recipe = read_table(Recipe, table, where, name=key)
    if problem := _problem(recipe):
        raise Error(f"{where} {problem}")
    return recipe


def _sdk_home(platform: str) -> Path | None:
    try:
        return platforms.get(platform).toolchain().home
    except Unavailable:
        return None


def _problem(recipe: Recipe) -> str | None:
    if not _PLAIN_NAME.fullmatch(recipe.name):
        return "needs a name of letters, digits and _ . + -"
    if not (recipe.library or recipe.header) or not all(map(_PLAIN_NAME.fullmatch, recipe.library)):
        return (
            f'needs the library\'s file name, such as library = "lib{recipe.name}.so", '
            f'or for headers alone one such as header = "{recipe.name}.h"'
        )
    if recipe.source and not recipe.library:
        return "has a source and no library; headers alone can only be found, not built"
    if not all(recipe.build) or (recipe.source and not recipe.build):
        return 'needs commands to build its source, such as build = [["make", "install"]]'
    for name in (recipe.variable, *recipe.env, *recipe.separators):
        if not _VARIABLE.fullmatch(name):
            return f"has {name!r} as the name of a variable"
    words = [word for command in recipe.build for word in command]
    defaults = [text for texts in recipe.env.values() for text in texts]
    for text in (*recipe.search, *recipe.prefix, *words, *defaults):
        if "" in variables_in(text):
            return f"has a stray $ in {text!r}; write $$ for a dollar sign"
    for text in (*recipe.search, *recipe.prefix):
        if not text.startswith(("/", "~", "$")):
            return f"has the relative folder {text!r}; start it with /, ~ or a $VARIABLE"
    for text in (*recipe.subfolder, *recipe.include, *recipe.wheels):
        if PurePath(text).is_absolute() or ".." in PurePath(text).parts:
            return f"has {text!r} where a folder inside another is needed"
    return None
