"""Builds all of a project's kernels at once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opforge import platforms
from opforge.build.archs import parse_archs, within
from opforge.build.builder import Builder, Outcome
from opforge.build.kernel import KernelRequest
from opforge.build.modes import Mode
from opforge.errors import Error, Unavailable
from opforge.platforms import Platform, process
from opforge.progress import say
from opforge.project.model import OperatorFolder, Project
from opforge.tables import check_table


class Target(NamedTuple):
    """One kernel, with the architectures that were asked of its platform."""

    folder: OperatorFolder
    platform: Platform
    kernel: str
    asked: tuple[str, ...]

    def archs(self) -> tuple[str, ...] | str:
        """Those that its build.toml allows of the asked ones, or the reason why it allows none."""
        limit = parse_archs(
            self.platform, self.folder.own_options(self.platform, self.kernel).archs
        )
        if not (limit and self.asked):
            return self.asked
        return within(self.platform, self.asked, limit) or (
            f"{self.folder.name} for {self.kernel} is limited to {', '.join(limit)}, "
            f"and this build is for {', '.join(self.asked)}"
        )


def find_targets(
    project: Project,
    platform_names: Sequence[str] = (),
    archs: Sequence[str] = (),
    operators: Sequence[str] = (),
) -> list[Target]:
    """The kernels of the named platforms and operators, or of all."""
    if not project.compiles:
        raise Error(
            f"{project.package} is installed from a wheel, which holds its kernels ready built",
            fix="run this in the project's source folder",
        )
    chosen = list(dict.fromkeys(map(platforms.get, platform_names or platforms.known())))
    for arch in archs:
        if not any(platform.parse_arch(arch) for platform in chosen):
            names = ", ".join(platform.name for platform in chosen)
            raise Error(f"{arch!r} is not an architecture of {names}")
    return [
        Target(folder, each, kernel, parse_archs(each, list(filter(each.parse_arch, archs))))
        for folder in project.select(operators)
        for each in chosen
        for kernel in folder.kernels(each)
    ]


def build_project(
    project: Project,
    platform_names: Sequence[str] = (),
    archs: Sequence[str] = (),
    operators: Sequence[str] = (),
    *,
    on_start: Callable[[str], None] = lambda title: None,
    on_finish: Callable[[Outcome], None] = lambda outcome: None,
    exact: bool = False,
    mode: Mode = "release",
) -> list[Outcome]:
    """Build for the named platforms, or for all that have a toolchain.

    An absent toolchain is a skip, unless its platform was named or the project requires it.
    So is an absent library, which needs the operator to be named too.
    `exact` refuses a cached library that this machine's toolchain would not have made.
    """
    process.may_compile()  # A wrong value is one error, not a failure of each kernel.
    _warn_of_mistakes(project)
    if not (targets := find_targets(project, platform_names, archs, operators)):
        return []
    hungriest = max((each.platform for each in targets), key=lambda each: each.job_memory_bytes)
    builder = Builder(on_start)

    def demanded(platform: Platform) -> bool:
        asked_for = platform_names and (operators or platform.name not in builder.compilers)
        return bool(asked_for) or platform.name in project.settings.require

    def build(target: Target) -> Outcome:
        folder, platform, kernel, _ = target
        without_library = functools.partial(Outcome, folder.name, platform.name, kernel)
        try:
            if isinstance(archs := target.archs(), str):
                outcome = without_library("skipped", archs)
            else:
                request = KernelRequest(folder, platform, kernel, mode)
                outcome = builder.for_archs(request, archs, exact)
        except Error as error:
            excused = isinstance(error, Unavailable) and not demanded(platform)
            outcome = without_library("skipped" if excused else "failed", str(error))
        on_finish(outcome)
        return outcome

    return process.in_parallel(build, targets, builder.job_limit(hungriest)[0])


def _warn_of_mistakes(project: Project) -> None:
    """In tables that this build may not use. The first release built in spite of them."""
    env, recipes = (project.settings.sections.get(name, {}) for name in ("env", "deps"))
    if project.home and (env or recipes):  # Other projects do not pay for the imports.
        from opforge.deps.recipe import find_recipe
        from opforge.platforms.environment import read_defaults

        try:
            read_defaults(env, project.home / "pyproject.toml")
            for name in check_table(recipes, "[tool.opforge.deps]"):
                find_recipe(name, recipes)
        except Error as error:
            say(f"warning: {error}")
