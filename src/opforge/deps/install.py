"""Gets a native library: the system's copy, else an earlier build, else a new one."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from opforge.deps import source
from opforge.deps.locate import (
    Dependency,
    absence,
    absolute,
    copy_in,
    named_folder,
    system_copies,
    wanted_files,
)
from opforge.deps.prefix import check_writable, place
from opforge.deps.process import Steps, without_credentials
from opforge.deps.recipe import Recipe, expand
from opforge.deps.records import Record, choose, digest, read_record, state_folder
from opforge.errors import Error
from opforge.folders import scratch_folder
from opforge.platforms.process import forbidden, may_compile

Say = Callable[[str], None]


@dataclass(frozen=True)
class Installed:
    origin: Literal["system", "source", "cached"]
    library: Path
    commit: str | None = None


def install(recipe: Recipe, prefix: Path | None, from_source: bool, say: Say) -> Installed:
    """Get a copy, and make it the one that kernels link from now on."""
    try:
        if not from_source and (found := _system_copy(recipe)):
            choose(recipe, None)
            return Installed("system", found.path)
        if not (recipe.source or from_source):
            raise absence(recipe)
        if not (recipe.source and recipe.build):
            raise Error(
                f"the recipe for {recipe.name} can find it, but not build it",
                fix=f"add source and build under [tool.opforge.deps.{recipe.name}]",
            )
        with _locked(recipe, say):
            installed = _reuse_or_build(recipe, prefix, say)
            choose(recipe, installed.library.parent)
            return installed
    except OSError as error:
        raise Error(
            f"cannot install {recipe.name}",
            found=str(error),
            fix="correct that, or set OPFORGE_CACHE_DIR to another folder",
        ) from None


def _system_copy(recipe: Recipe) -> Dependency | None:
    """Our own builds do not count, wherever they lie: their options may be out of date."""
    named = named_folder(recipe)
    for found in filter(None, (copy_in(recipe, named) if named else None, *system_copies(recipe))):
        record = read_record(found.prefix, recipe.name)
        if not (record and str(found.path.relative_to(found.prefix)) in record.files):
            return found
    return None


def _reuse_or_build(recipe: Recipe, prefix: Path | None, say: Say) -> Installed:
    state, variables = state_folder(recipe), recipe.variables()
    if not shutil.which("git"):
        raise Error(f"building {recipe.name} needs git, which is not on PATH", fix="install git")
    if unset := source.unset_variables(recipe, variables):
        raise Error(f"building {recipe.name} needs {', '.join(unset)} to be set")
    prefix = absolute(prefix or [*expand(recipe.prefix, variables), f"{state}/prefix"][0])
    settings = {name: variables[name] for name in recipe.env if name in variables}
    options = _options(recipe, variables, settings)
    steps = Steps(recipe.name, state / "build.log", settings, say)

    record = read_record(prefix, recipe.name)
    if record and record.options == options and (library := _intact(recipe, record, prefix)):
        current = source.current_commits(recipe, steps, state)
        if not current or record.commit in current:
            return Installed("cached", library, record.commit)

    if not may_compile():
        raise forbidden(recipe.name, f"opforge deps install {recipe.name}")
    check_writable(prefix)
    for left_by_a_killed_build in state.glob("scratch-*"):
        shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
    with scratch_folder(state) as scratch:
        say(f"fetching {recipe.branch} of {options['source']}")
        commit = source.fetch(recipe, steps, scratch / "source")
        staged = scratch / "prefix"
        staged.mkdir()
        source.build(recipe, steps, scratch / "source", staged, variables)
        if (built := copy_in(recipe, staged)) is None:
            raise steps.failure(f"the build succeeded, but installed no {wanted_files(recipe)}")
        if displaced := place(staged, prefix, recipe.name, commit, options):
            say(f"files that were in the way, and not ours, are now in {displaced}")
        return Installed("source", prefix / built.path.relative_to(staged), commit)


def _options(
    recipe: Recipe, variables: Mapping[str, str], settings: Mapping[str, str]
) -> dict[str, Any]:
    """Whatever decides the result, apart from the commit, as it reads back from JSON."""
    variables = {**variables, "PREFIX": "$PREFIX", "JOBS": "$JOBS"}
    return {
        "source": without_credentials(recipe.source),
        "branch": recipe.branch,
        "subfolder": list(recipe.subfolder),
        "build": [expand(command, variables) for command in recipe.build],
        "optional-flags": list(recipe.optional_flags),
        "env": dict(settings),
    }


def _intact(recipe: Recipe, record: Record, prefix: Path) -> Path | None:
    """The recorded build's library, if every file is still as the build left it."""
    if any(digest(prefix / file) != expected for file, expected in record.files.items()):
        return None
    folders = ((prefix / file).parent for file in record.files if Path(file).name in recipe.library)
    copies = filter(None, (copy_in(recipe, folder) for folder in folders))
    return next((found.library for found in copies), None)


@contextlib.contextmanager
def _locked(recipe: Recipe, say: Say) -> Iterator[None]:
    state_folder(recipe).mkdir(parents=True, exist_ok=True)
    lock = FileLock(state_folder(recipe) / "lock")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        say(f"waiting for another install of {recipe.name}")
        held = lock.acquire()
    with held:
        yield
