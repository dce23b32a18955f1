"""Finds the copy of a native library that a kernel should link. It writes nothing."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opforge.deps.recipe import Recipe, expand, find_recipe
from opforge.deps.records import chosen_folder
from opforge.errors import Unavailable


@dataclass(frozen=True)
class Dependency:
    library: Path | None
    """None if it is only headers."""
    include: tuple[Path, ...]
    prefix: Path
    chosen_by: str | None = None
    """How someone asked for this very copy. None if a search came upon it."""

    @property
    def path(self) -> Path:
        """What stands for this copy: its library, else its prefix."""
        return self.library or self.prefix


def locate(name: str, project_recipes: Mapping[str, Any]) -> Dependency:
    """The chosen copy, or Unavailable with the reason."""
    recipe = find_recipe(name, project_recipes)
    if found := chosen_copy(recipe, recipe) or next(system_copies(recipe), None):
        return found
    raise absence(recipe)


def linked(names: Iterable[str], project_recipes: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that have a library. The others are needed only by the compiler."""
    return tuple(name for name in names if find_recipe(name, project_recipes).library)


def chosen_copy(recipe: Recipe, wanted: Recipe) -> Dependency | None:
    """The one that the recipe's variable names, else the source build installed last.

    `wanted` is the recipe, or a variant that names the files which the copy must have.
    """
    if folder := named_folder(recipe):
        chosen_by, fix = recipe.variable, "correct or unset it"
    elif folder := chosen_folder(recipe):
        chosen_by, fix = "opforge deps install", f"run opforge deps install {recipe.name} again"
    else:
        return None
    if found := copy_in(wanted, folder):
        return replace(found, chosen_by=chosen_by)
    raise Unavailable(f"{chosen_by} chose {folder}, which has no {wanted_files(wanted)}; {fix}")


def named_folder(recipe: Recipe) -> Path | None:
    setting = os.environ.get(recipe.variable, "").strip()
    return absolute(setting) if setting else None


def system_copies(recipe: Recipe) -> Iterator[Dependency]:
    wheels = [absolute(entry) / wheel for entry in sys.path for wheel in recipe.wheels]
    for folder in (*_searched(recipe), *wheels):
        if found := copy_in(recipe, folder):
            yield found


def copy_in(recipe: Recipe, folder: Path) -> Dependency | None:
    """The copy in a folder that is either an installation's prefix or its lib folder."""
    layouts = ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")
    prefixes = [
        folder.parents[layout.count("/")]
        for layout in layouts
        if str(folder).endswith(f"/{layout}")
    ]
    places = [(folder, folder / layout) for layout in layouts]
    for prefix, lib in (*places, (next(iter(prefixes), folder), folder)):
        library = next(filter(os.path.isfile, (lib / name for name in recipe.library)), None)
        if library is None and recipe.library:
            continue
        include = tuple(filter(os.path.isdir, (prefix / name for name in recipe.include)))
        if not recipe.header or any(os.path.isfile(path / recipe.header) for path in include):
            return Dependency(library, include, prefix)
    return None


def absence(recipe: Recipe) -> Unavailable:
    places = [*map(str, _searched(recipe)), *(["an installed wheel"] if recipe.wheels else [])]
    install = f"run opforge deps install {recipe.name}" if recipe.source else ""
    fixes = filter(None, (install, recipe.hint, f"set {recipe.variable}"))
    where = f" in {' or '.join(places)}" if places else ""
    return Unavailable(f"there is no {wanted_files(recipe)}{where}; {', or '.join(fixes)}")


def wanted_files(recipe: Recipe) -> str:
    return " with ".join(filter(None, (*recipe.library[:1], recipe.header)))


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _searched(recipe: Recipe) -> list[Path]:
    return list(dict.fromkeys(map(absolute, expand(recipe.search, recipe.variables()))))
