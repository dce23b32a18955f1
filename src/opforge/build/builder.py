"""Builds kernels, one at a time or a whole project's at once."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opforge import platforms
from opforge.build.cache import Slot
from opforge.build.compile import compile_into
from opforge.build.jobs import free_memory_bytes, job_count
from opforge.build.project import OperatorFolder, Project
from opforge.build.recipe import Compiler, Recipe, make_recipe
from opforge.errors import Error, Unavailable
from opforge.platforms import Platform

Status = Literal["built", "cached", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome:
    name: str
    platform: str
    status: Status
    reason: str | None = None
    path: Path | None = None
    archs: tuple[str, ...] = ()
    elapsed_s: float = 0.0


class Builder:
    """Finds each toolchain once, and builds with it."""

    def __init__(self, on_start: Callable[[Recipe], None] = lambda recipe: None) -> None:
        self._on_start = on_start
        self._compilers: dict[str, Compiler] = {}
        self._lock = threading.Lock()

    def compiler(self, platform: Platform) -> Compiler:
        with self._lock:
            if platform.name not in self._compilers:
                self._compilers[platform.name] = Compiler(platform, platform.toolchain())
            return self._compilers[platform.name]

    def recipe(
        self,
        folder: OperatorFolder,
        platform: Platform,
        archs: Sequence[str] = (),
        source: Path | None = None,
    ) -> Recipe:
        """Raises Unavailable if the toolchain or a library that the kernel needs is absent."""
        source = source or folder.source(platform)
        assert source is not None
        contract = folder.contract  # A broken op.py is a failure even where there is no compiler.
        options = folder.options(platform)
        compiler = self.compiler(platform)
        dependencies = []
        if options.needs:
            # Importing this is a tenth of a cached build's time, and most kernels need none.
            from opforge import deps

            recipes = folder.project.settings.sections.get("deps", {})
            dependencies = [deps.locate(name, recipes) for name in options.needs]
        return make_recipe(contract, source, compiler, options, archs, dependencies)

    def make(self, recipe: Recipe) -> Outcome:
        """The recipe's library, from the cache or the compiler. Raises BuildError."""
        name, platform = recipe.name, recipe.platform.name
        slot = Slot(name, platform, recipe.key, recipe.library_links)
        status: Status = "cached"
        started = time.monotonic()
        if (library := slot.library()) is None:
            self._on_start(recipe)
            with slot.locked():
                if (library := slot.library()) is None:
                    library, status = compile_into(slot, recipe), "built"
        elapsed_s = time.monotonic() - started
        return Outcome(name, platform, status, None, library, recipe.archs, elapsed_s)

    def build_project(
        self,
        project: Project,
        platform_names: Sequence[str] = (),
        archs: Sequence[str] = (),
        operators: Sequence[str] = (),
        on_finish: Callable[[Outcome], None] = lambda outcome: None,
    ) -> list[Outcome]:
        """Build for the named platforms, or for all that have a toolchain.

        An absent toolchain is a skip, unless its platform was named or the project requires it.
        So is an absent library, which needs the operator to be named too.
        """
        if not project.compiles:
            raise Error(
                f"{project.package} is installed from a wheel, which holds its kernels ready built",
                fix="run this in the project's source folder",
            )
        named = [platforms.get(name) for name in platform_names]
        chosen = list(dict.fromkeys(named or platforms.known().values()))
        archs_of = {p.name: [arch for arch in archs if p.parse_arch(arch)] for p in chosen}
        for arch in archs:
            if not any(arch in taken for taken in archs_of.values()):
                raise Error(f"{arch!r} is not an architecture of {', '.join(archs_of)}")

        def demanded(platform: Platform) -> bool:
            asked_for = platform in named and (operators or platform.name not in self._compilers)
            return bool(asked_for) or platform.name in project.settings.require

        def build(folder: OperatorFolder, platform: Platform) -> Outcome:
            try:
                outcome = self.make(self.recipe(folder, platform, archs_of[platform.name]))
            except Error as error:
                skipped = isinstance(error, Unavailable) and not demanded(platform)
                status: Status = "skipped" if skipped else "failed"
                outcome = Outcome(folder.name, platform.name, status, str(error))
            on_finish(outcome)
            return outcome

        targets = [(f, p) for f in project.select(operators) for p in chosen if f.source(p)]
        bytes_per_job = max((platform.job_memory_bytes for _, platform in targets), default=1)
        jobs = job_count(bytes_per_job, free_memory_bytes())

        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(jobs) as pool:
            return list(pool.map(lambda target: build(*target), targets))
