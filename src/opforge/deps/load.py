"""Makes the copy that was chosen the one that a kernel gets when it is loaded.

The loader satisfies a kernel with any library of the right soname that is in the process already,
and then prefers LD_LIBRARY_PATH to the kernel's own run path. Loading ours first settles both.
"""

import contextlib
import ctypes
import itertools
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opforge.binaries.elf import Elf
from opforge.deps.locate import Dependency, absence, chosen_copy, locate, system_copies
from opforge.deps.recipe import find_recipe
from opforge.errors import Error, Unavailable
from opforge.platforms import Platform
from opforge.platforms.dynamic import loaded_file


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
        with contextlib.suppress(OSError):
            return _by_name(soname)
    raise absence(wanted)


def supply(
    links: Collection[str], needs: Iterable[str], recipes: Mapping[str, Any], platform: Platform
) -> None:
    """Load all that a wheel's kernel links, so that its request for each name finds that."""
    for recipe in needs:
        preload(recipe, recipes, links)
    for name in links:
        try:
            _by_name(name, runtime_folders(platform))
        except OSError as error:
            absent = str(error).startswith(f"{name}: cannot")
            problem = "is not installed" if absent else f"does not load ({error})"
            raise Unavailable(
                f"it needs {name}, which {problem}; install the runtime that holds it, and add its "
                "folder to LD_LIBRARY_PATH"
            ) from None


def runtime_folders(platform: Platform) -> Iterator[Path]:
    with contextlib.suppress(Error):
        yield from platform.environment(os.environ).paths.get("LD_LIBRARY_PATH", ())
    # Frameworks and vendors ship their runtimes as Python packages too.
    for site in sys.path:
        if site.endswith(("site-packages", "dist-packages")):
            for pattern in ("*/lib", "*/*/lib"):
                yield from sorted(Path(site).glob(pattern))


def _by_name(name: str, folders: Iterable[Path] = ()) -> Path:
    """The loader's own choice comes first, since it prefers a copy that the framework loaded."""
    files = (folder / name for folder in folders if (folder / name).is_file())
    for candidate in itertools.chain([name], map(str, files)):
        try:
            ctypes.CDLL(candidate, os.RTLD_NOW)
            return loaded_file(candidate) or Path(candidate)
        except OSError as error:
            failure = error
    raise failure


def _load(dependency: Dependency) -> Path:
    library = dependency.path
    try:
        if (present := loaded_file(Elf(library).soname or library.name)) is None:
            ctypes.CDLL(str(library), os.RTLD_NOW)
            return library
    except (Error, OSError) as error:
        raise Unavailable(f"cannot load {library}: {str(error).splitlines()[0]}") from None
    # Unless someone asked for a copy, sharing the framework's is better than holding two.
    if dependency.chosen_by and present.resolve() != library.resolve():
        raise Unavailable(
            f"{dependency.chosen_by} chose {library}, but this process has loaded {present} "
            f"already; start it with LD_PRELOAD={library}"
        )
    return present
