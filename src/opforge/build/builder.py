"""Gets libraries, from the cache or else from the compiler."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opforge.build.archs import age, parse_archs
from opforge.build.cache import Entry
from opforge.build.recipe import Archs, Compiler, Recipe, Request
from opforge.errors import Error, Unavailable
from opforge.folders import cache_root
from opforge.platforms import Platform, process
from opforge.platforms.jobs import free_memory_bytes, job_count

Status = Literal["built", "cached", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome:
    name: str
    platform: str
    target: str
    """The platform, or one of its further kernels: cuda_hopper."""
    status: Status
    reason: str | None = None
    path: Path | None = None
    archs: Archs = ()
    elapsed_s: float = 0.0
    warnings: str = ""

    def __str__(self) -> str:
        archs = f" ({', '.join(self.archs)})" if self.archs else ""
        took = f" in {self.elapsed_s:.1f} s" if self.status == "built" else ""
        return f"{self.name} for {self.target}{archs}{took}"


class Builder:
    """Finds each toolchain once, and runs no more compilers at once than the machine holds."""

    def __init__(
        self, on_start: Callable[[str], None] = lambda title: None, job_memory_bytes: int = 0
    ) -> None:
        self._on_start, self._job_memory_bytes = on_start, job_memory_bytes
        self.compilers: dict[str, Compiler] = {}
        self._job_limit: tuple[int, threading.Semaphore] | None = None
        self._lock = threading.Lock()

    def compiler(self, platform: Platform) -> Compiler:
        with self._lock:
            if platform.name not in self.compilers:
                self.compilers[platform.name] = Compiler(platform, platform.toolchain())
            return self.compilers[platform.name]

    def job_limit(self, platform: Platform) -> tuple[int, threading.Semaphore]:
        """How many compilers may run at once, and the semaphore that enforces it."""
        with self._lock:
            if self._job_limit is None:
                each_bytes = self._job_memory_bytes or platform.job_memory_bytes
                jobs = job_count(each_bytes, free_memory_bytes())
                self._job_limit = jobs, threading.Semaphore(jobs)
            return self._job_limit

    def recipe(self, request: Request, archs: Archs = ()) -> Recipe:
        """Raises Unavailable if the toolchain or a library that it needs is absent."""
        compiler = self.compiler(request.platform)
        return request.recipe(compiler, archs or request.archs or compiler.default_archs)

    def make(self, recipe: Recipe) -> Outcome:
        """Its library, from the cache or the compiler. Raises BuildError or Unavailable."""
        request, started, may_compile = recipe.request, time.monotonic(), process.may_compile()
        if library := recipe.slot.library():
            return _outcome(request, "cached", library, recipe.archs, time.monotonic() - started)
        if not may_compile:
            entry = recipe.slot.entry()
            raise _forbidden(request, recipe.archs, entry.fault() if entry else None)
        toolchain = self.compiler(request.platform).toolchain
        if reason := request.platform.why_cannot_target(toolchain, recipe.archs):
            raise Unavailable(reason)
        from opforge.build.compile import Compilation  # A hit does not pay for the import.

        self._on_start(request.title(recipe.archs))
        request.before_compiling()
        compilation = Compilation(recipe, *self.job_limit(request.platform))
        library, built = recipe.slot.fill(compilation.library)
        elapsed_s, said = time.monotonic() - started, compilation.warnings()
        status: Status = "built" if built else "cached"
        return _outcome(request, status, library, recipe.archs, elapsed_s, said)

    def for_device(self, request: Request, arch: str | None) -> Outcome:
        """A library that runs on this architecture: any in the cache that does, else a new one.

        Raises Unavailable if it cannot be built here. Where building is forbidden, an absent
        compiler is expected, and is no excuse for running something else.
        """
        platform, declared = request.platform, request.archs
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
            recipe = self.recipe(request, archs)
        except Unavailable as absence:
            try:
                return _as_built(request, archs, serves, absence)
            except Unavailable as reason:
                if process.may_compile() or platform.name in self.compilers:
                    raise
                raise _forbidden(request, archs, str(reason)) from None
        # With the device unknown, only the default architectures are known to suit it.
        return self._obtain(recipe, serves) if arch else self.make(recipe)

    def for_archs(self, request: Request, archs: Archs, exact: bool) -> Outcome:
        """Architectures that nobody named may also be served by a library that has more.

        `exact` refuses a cached library that this machine's toolchain would not have made.
        """
        named = archs or request.archs
        try:
            compiler = self.compiler(request.platform)
        except Unavailable as absence:
            if exact:
                raise
            return _as_built(request, named, lambda built: not named or built == named, absence)
        if exact or named:
            return self.make(self.recipe(request, named))
        return self._obtain(self.recipe(request), set(compiler.default_archs).issubset)

    def check(self, request: Request) -> Path | None:
        """None if it can be built, else a cached library. Raises Unavailable if neither holds."""
        try:
            self.recipe(request)
        except Unavailable as absence:
            return _as_built(request, (), lambda built: True, absence).path
        return None

    def _obtain(self, recipe: Recipe, serves: Callable[[Archs], bool]) -> Outcome:
        request = recipe.request
        others = _candidates(request, recipe.archs, serves) if recipe.archs else []
        for built in dict.fromkeys(entry.archs for entry in others):
            if library := self.recipe(request, built).slot.library():
                return _outcome(request, "cached", library, built)
        return self.make(recipe)


def _as_built(
    request: Request, archs: Archs, serves: Callable[[Archs], bool], absence: Unavailable
) -> Outcome:
    """A cached library, where the compiler or a dependency's headers are absent."""
    faults = []
    for entry in _candidates(request, archs, serves):
        if (fault := entry.fault(has_compiler=False)) is None:
            return _outcome(request, "cached", entry.library, entry.archs)
        faults.append(fault)
    if faults:
        raise Unavailable(f"{absence} (the cached library is of no use: {faults[0]})")
    raise absence


def _candidates(request: Request, archs: Archs, serves: Callable[[Archs], bool]) -> list[Entry]:
    """The best first. Code for an older architecture may be slower, or need compiling to load."""

    def newest_usable(entry: Entry) -> list[int]:
        runs_on = request.platform.runs_on
        usable = (one for one in entry.archs if all(runs_on([one], each) for each in archs))
        return max(map(age, usable), default=[])

    entries = [e for e in request.bucket.entries(request.variables) if serves(e.archs)]
    return sorted(entries, key=newest_usable, reverse=True)


def _outcome(
    request: Request, status: Status, path: Path, archs: Archs, took_s: float = 0.0, said: str = ""
) -> Outcome:
    names = request.name, request.platform.name, request.target
    return Outcome(*names, status, None, path, archs, took_s, said)


def _forbidden(request: Request, archs: Archs, fault: str | None) -> Error:
    return process.forbidden(
        request.title(archs),
        request.command(archs),
        found=fault or f"the cache at {cache_root()} has no build of it with these settings",
    )
