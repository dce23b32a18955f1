"""Builds kernels, one at a time or a whole project's at once."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from opforge import platforms
from opforge.build.cache import Entry
from opforge.build.jobs import free_memory_bytes, job_count
from opforge.build.recipe import Compiler, Recipe, Request, make_recipe, parse_archs
from opforge.errors import Error, Unavailable
from opforge.folders import cache_root
from opforge.platforms import Platform, process
from opforge.project.model import OperatorFolder, Project

if TYPE_CHECKING:
    from opforge.deps import Dependency

Status = Literal["built", "cached", "skipped", "failed"]
Archs = tuple[str, ...]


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
        request = Request(folder, platform, source)
        return self._recipe(request, parse_archs(platform, archs or request.options.archs))

    def make(self, recipe: Recipe) -> Outcome:
        """The recipe's library, from the cache or the compiler. Raises BuildError."""
        started, built = time.monotonic(), False
        may_compile = process.may_compile()
        if (library := recipe.slot.library()) is None:
            if not may_compile:
                entry = recipe.slot.entry()
                raise _forbidden(recipe.request, recipe.archs, entry.fault() if entry else None)
            from opforge.build.compile import compile_into  # A hit does not pay for the import.

            self._on_start(recipe)
            library, built = recipe.slot.fill(lambda: compile_into(recipe.slot, recipe))
        status: Status = "built" if built else "cached"
        elapsed_s = time.monotonic() - started
        return Outcome(
            recipe.name, recipe.platform.name, status, None, library, recipe.archs, elapsed_s
        )

    def for_device(self, request: Request, arch: str | None) -> Outcome:
        """A library that runs on this architecture: any in the cache that does, else a new one.

        Raises Unavailable if it cannot be built here. Where building is forbidden, an absent
        compiler is expected, and is no excuse for running something else.
        """
        platform = request.platform
        declared = parse_archs(platform, request.options.archs)
        if declared and arch and not platform.runs_on(declared, arch):
            raise Unavailable(
                f"is set to build for {', '.join(declared)}, and the device is {arch}"
            )

        by_driver = bool(declared and arch and not platform.has_machine_code(declared, arch))
        if by_driver and arch:
            toolkit = platform.version(platform.home())
            if refusal := platform.why_driver_cannot_compile(toolkit, arch):
                raise Unavailable(refusal)

        def serves(built: Archs) -> bool:
            allowed = not declared or set(built) <= set(declared)
            fits = platform.runs_on if by_driver else platform.has_machine_code
            return allowed and (not arch or (bool(built) and fits(built, arch)))

        archs = declared or parse_archs(platform, [arch] if arch else [])
        try:
            recipe = self._recipe(request, archs)
        except Unavailable as absence:
            try:
                return self._as_built(request, archs, serves, absence)
            except Unavailable as reason:
                if process.may_compile() or platform.name in self._compilers:
                    raise
                raise _forbidden(request, archs, str(reason)) from None
        # With the device unknown, only the default architectures are known to suit it.
        return self._obtain(recipe, serves) if arch else self.make(recipe)

    def check(self, request: Request) -> Path | None:
        """None if it can be built, else a cached library. Raises Unavailable if neither holds."""
        try:
            self._recipe(request, parse_archs(request.platform, request.options.archs))
        except Unavailable as absence:
            return self._as_built(request, (), lambda built: True, absence).path
        return None

    def _for_project(self, request: Request, archs: Sequence[str], exact: bool) -> Outcome:
        """Architectures that nobody named may also be served by a library that has more."""
        platform = request.platform
        named = parse_archs(platform, archs or request.options.archs)
        try:
            compiler = self.compiler(platform)
        except Unavailable as absence:
            if exact:
                raise
            return self._as_built(
                request, named, lambda built: not named or built == named, absence
            )
        if exact or named:
            return self.make(self._recipe(request, named))
        return self._obtain(self._recipe(request, ()), set(compiler.default_archs).issubset)

    def _recipe(self, request: Request, archs: Archs) -> Recipe:
        compiler = self.compiler(request.platform)
        dependencies = _dependencies(request)
        return make_recipe(request, compiler, archs or compiler.default_archs, dependencies)

    def _obtain(self, recipe: Recipe, serves: Callable[[Archs], bool]) -> Outcome:
        request = recipe.request
        others = _candidates(request, recipe.archs, serves) if recipe.archs else []
        for built in dict.fromkeys(entry.variant.archs for entry in others):
            if library := self._recipe(request, built).slot.library():
                return _cached(request, library, built)
        return self.make(recipe)

    def _as_built(
        self, request: Request, archs: Archs, serves: Callable[[Archs], bool], absence: Unavailable
    ) -> Outcome:
        """A cached library, where the compiler or a dependency's headers are absent."""
        faults = []
        for entry in _candidates(request, archs, serves):
            if (fault := entry.fault(has_compiler=False)) is None:
                return _cached(request, entry.library, entry.variant.archs)
            faults.append(fault)
        if faults:
            raise Unavailable(f"{absence} (the cached library is of no use: {faults[0]})")
        raise absence

    def build_project(
        self,
        project: Project,
        platform_names: Sequence[str] = (),
        archs: Sequence[str] = (),
        operators: Sequence[str] = (),
        on_finish: Callable[[Outcome], None] = lambda outcome: None,
        exact: bool = False,
    ) -> list[Outcome]:
        """Build for the named platforms, or for all that have a toolchain.

        An absent toolchain is a skip, unless its platform was named or the project requires it.
        So is an absent library, which needs the operator to be named too.
        `exact` refuses a cached library that this machine's toolchain would not have made.
        """
        if not project.compiles:
            raise Error(
                f"{project.package} is installed from a wheel, which holds its kernels ready built",
                fix="run this in the project's source folder",
            )
        process.may_compile()  # A wrong value is one error, not a failure of each kernel.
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
                request = Request(folder, platform, None)
                outcome = self._for_project(request, archs_of[platform.name], exact)
            except Error as error:
                skipped = isinstance(error, Unavailable) and not demanded(platform)
                status: Status = "skipped" if skipped else "failed"
                outcome = Outcome(folder.name, platform.name, status, str(error))
            on_finish(outcome)
            return outcome

        targets = [(f, p) for f in project.select(operators) for p in chosen if f.source(p)]
        bytes_per_job = max((platform.job_memory_bytes for _, platform in targets), default=1)
        jobs = job_count(bytes_per_job, free_memory_bytes())
        return process.in_parallel(lambda target: build(*target), targets, jobs)


def _dependencies(request: Request) -> list["Dependency"]:
    if not request.options.needs:
        return []
    # Importing this is a tenth of a cached build's time, and most kernels need none.
    from opforge import deps

    return [deps.locate(name, request.recipes) for name in request.options.needs]


def _candidates(request: Request, archs: Archs, serves: Callable[[Archs], bool]) -> list[Entry]:
    """The best first. Code for an older architecture may be slower, or need compiling to load."""

    def newest_usable(entry: Entry) -> list[int]:
        runs_on = request.platform.runs_on
        usable = (one for one in entry.variant.archs if all(runs_on([one], each) for each in archs))
        return max(([*map(int, re.findall(r"\d+", one))] for one in usable), default=[])

    entries = [e for e in request.shelf.entries(request.variables) if serves(e.variant.archs)]
    return sorted(entries, key=newest_usable, reverse=True)


def _cached(request: Request, library: Path, archs: Archs) -> Outcome:
    return Outcome(request.folder.name, request.platform.name, "cached", None, library, archs)


def _forbidden(request: Request, archs: Archs, fault: str | None) -> Error:
    shown = f" ({', '.join(archs)})" if archs else ""
    return process.forbidden(
        f"{request.folder.name} for {request.platform.name}{shown}",
        request.command(archs),
        found=fault or f"the cache at {cache_root()} has no build of it with these settings",
    )
