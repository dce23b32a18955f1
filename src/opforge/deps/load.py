"""Makes the copy that was chosen the one that a kernel gets when it is loaded.

The loader satisfies a kernel with any library of the right soname that is in the process already,
and then prefers LD_LIBRARY_PATH to the kernel's own run path. Loading ours first settles both.
"""

import ctypes
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opforge.binaries.elf import Elf
from opforge.deps.locate import Dependency, absence, chosen_copy, locate, system_copies
from opforge.deps.recipe import find_recipe
from opforge.errors import Error, Unavailable
from opforge.platforms.dynamic import loaded_file, opened_file


def preload(name: str, project_recipes: Mapping[str, Any], needed: Collection[str] = ()) -> Path:
    """Load a dependency ahead of a kernel, and give the file that the kernel will use.

    `needed` holds the sonames that a kernel built elsewhere asks for. Its copy must have one of
    them, needs no headers, and may be any that the loader knows. Raises Unavailable.
    """
    if not needed:
        return _load(locate(name, project_recipes))
    recipe = find_recipe(name, project_recipes)
    stems = {file.partition(".so")[0] for file in recipe.library}
    sonames = tuple(soname for soname in needed if soname.partition(".so")[0] in stems)
    wanted = replace(recipe, library=sonames or recipe.library, header="")
    if found := chosen_copy(recipe, wanted) or next(system_copies(wanted), None):
        return _load(found)
    for soname in wanted.library:
        if path := opened_file(soname, os.RTLD_NOW):
            return path
    raise absence(wanted)


def _load(dependency: Dependency) -> Path:
    library = dependency.path
    present = loaded_file(_soname(library))
    if present is None:
        try:
            ctypes.CDLL(str(library), os.RTLD_NOW)
        except OSError as error:
            raise Unavailable(f"cannot load {library}: {error}") from None
        return library
    # Unless someone asked for a copy, sharing the framework's is better than holding two.
    if dependency.chosen_by and present.resolve() != library.resolve():
        raise Unavailable(
            f"{dependency.chosen_by} chose {library}, but this process has loaded {present} "
            f"already; start it with LD_PRELOAD={library}"
        )
    return present


def _soname(library: Path) -> str:
    try:
        return Elf(library).soname or library.name
    except Error as error:
        raise Unavailable(f"cannot load {library}: {str(error).splitlines()[0]}") from None
