"""Runs the commands of a recipe, for a kernel or a graph pass."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from opforge.binaries.elf import Elf
from opforge.build.cache import unusable_cache
from opforge.build.recipe import DEPFILE, LIBRARY, OBJECT, Recipe, part_object
from opforge.build.scratch import Scratch, StepFailed
from opforge.build.tracker import InputTracker
from opforge.errors import BuildError
from opforge.folders import scratch_folder
from opforge.platforms.process import in_parallel

_NO_SPACE = re.compile("No space left on device|Disk quota exceeded|File size limit exceeded")
_FROM_STUB = re.compile(r",?\n? *(?:In file included )?from \S*_kernel\.\w+:1(?=:\n)")
_SHOWN_WARNING_LINES = 60


class Workspace(Scratch):
    """A scratch folder with a recipe's files in it, and a tracker of what its commands read."""

    def __init__(self, folder: Path, recipe: Recipe, log: list[str], jobs: int) -> None:
        super().__init__(folder, {**recipe.links, **recipe.kept_links}, log)
        self.jobs = jobs
        for name, text in recipe.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(os.fsencode(text))
        self.tracker = InputTracker(self, recipe.compiler, recipe.request.own_folders, recipe.files)
        self.tracker.configured(map(str, recipe.watched))
        self.tracker.before_compiling(recipe.request.flags)


class Compilation:
    """Builds one library. All compilations share `semaphore`, which limits their compilers."""

    def __init__(self, recipe: Recipe, jobs: int, semaphore: threading.Semaphore) -> None:
        self._recipe, self._jobs, self._semaphore = recipe, jobs, semaphore
        self._log: list[str] = []
        self._said: list[str] = []

    def library(self) -> Path:
        """Build it and keep it in its slot, whose lock the caller holds. Raises BuildError."""
        log = self._recipe.slot.log
        try:
            library = self._make(self._recipe)
        except StepFailed as failure:
            if no_space := _NO_SPACE.search(str(failure)):
                raise unusable_cache(f"the compiler says: {no_space[0]}", full=True) from None
            from opforge.explain.summary import summarize_failure  # Only a failure pays for it.

            log.write_bytes(os.fsencode("".join(self._log)))
            raise BuildError(
                f"cannot build {self._recipe.request.title(())}",
                found=summarize_failure(str(failure), kernel=self._recipe.steps is None),
                fix=f"correct that and build again; the whole log is {log}",
            ) from None
        log.write_bytes(os.fsencode("".join(self._log)))
        return library

    def warnings(self) -> str:
        """What the compiler printed for the sources that it has just compiled."""
        text = _FROM_STUB.sub("", "".join(dict.fromkeys(self._said)))
        lines = [line for line in text.splitlines() if line.strip(": ")]
        if (hidden := len(lines) - _SHOWN_WARNING_LINES) > 0:
            lines[-hidden:] = [f"... and {hidden} more lines, in {self._recipe.slot.log}"]
        return "\n".join(lines)

    def _make(self, recipe: Recipe, again: bool = False) -> Path:
        """If an input changes meanwhile, it is made once more."""
        objects = self._objects(recipe)
        with self._semaphore, _folder(recipe) as folder:
            work = Workspace(folder, recipe, self._log, self._jobs)
            made = recipe.steps(work) if recipe.steps else self._run(work, recipe, objects)
            if recipe is self._recipe:
                _check_entry_point(recipe, made)
            read = work.tracker.inputs(outputs_allowed=again)
            for part, linked in zip(recipe.parts, objects, strict=True):
                entry = part.slot.entry()
                fresh = entry and entry.library == linked and not entry.fault()
                read = read | entry.inputs if read and entry and fresh else None
            if read or again:
                variables = recipe.request.variables
                return recipe.slot.publish(made, recipe.archs, variables, read, recipe.kept_links)
        return self._make(recipe, again=True)

    def _objects(self, recipe: Recipe) -> list[Path]:
        """One part's failure stops no other, so that the user sees the errors of all."""
        failures = {}

        def make(part: Recipe) -> Path:
            try:
                return part.slot.library() or part.slot.fill(lambda: self._make(part))[0]
            except StepFailed as failure:
                failures[part.source] = str(failure)
                return Path()

        objects = in_parallel(make, recipe.parts, self._jobs) if recipe.parts else []
        if failures:
            raise StepFailed("".join(failures.get(part.source, "") for part in recipe.parts))
        return objects

    def _run(self, work: Workspace, recipe: Recipe, objects: list[Path]) -> Path:
        work.tracker.flags([*recipe.compile[1:], *recipe.link[1:]])
        if recipe.compile:
            ccache = shutil.which("ccache")
            output = work.run([ccache, *recipe.compile] if ccache else recipe.compile)
            self._said.append(work.with_real_paths(output))
            work.tracker.compiled(_written(work.folder / DEPFILE, recipe.compile[0]))
        if not recipe.link:
            return _written(work.folder / OBJECT, recipe.compile[0])
        for index, path in enumerate(objects):
            shutil.copyfile(path, work.folder / part_object(index))
        work.tracker.linked(work.run(recipe.link))
        return _written(work.folder / LIBRARY, recipe.link[0])


@contextlib.contextmanager
def _folder(recipe: Recipe) -> Iterator[Path]:
    if recipe.folder is None:
        with scratch_folder(recipe.slot.path) as folder:
            yield folder
        return
    try:
        if recipe.folder.exists():
            shutil.rmtree(recipe.folder)
        recipe.folder.mkdir(parents=True)
    except OSError as error:
        raise BuildError(f"cannot build in {recipe.folder}", found=str(error)) from None
    yield recipe.folder


def _written(path: Path, program: str) -> Path:
    if not path.exists():
        raise StepFailed(f"{program} succeeded but wrote no output\n")
    return path


def _check_entry_point(recipe: Recipe, library: Path) -> None:
    request = recipe.request
    if request.entry_point not in Elf(library).symbols.exported:
        source = (recipe.parts or [recipe])[0].source or request.name
        problem = f"it defines no {request.entry_point}; end it with {request.entry_macro}(...)"
        raise StepFailed(f"{source}: error: {problem}")
