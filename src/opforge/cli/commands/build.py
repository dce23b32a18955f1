import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from opforge.build.builder import Builder, Outcome
from opforge.cli.options import Json, Operators, ProjectPath
from opforge.cli.output import print_error, print_json, say
from opforge.errors import Error
from opforge.project.model import Project, open_project

_PLUGINS = "mindspore"
"""Selects a project's plugins, as a platform's name selects its kernels."""


def command(
    project: ProjectPath = None,
    platform: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="Only this platform, which must then build. Repeatable."),
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="A", help="Build for this architecture, such as sm_90. Repeatable."),
    ] = None,
    op: Operators = None,
    json: Json = False,
) -> None:
    """Build the kernels for every platform whose toolchain is found, and any MindSpore plugins."""

    def finished(outcome: Outcome) -> None:
        if not json and outcome.status != "skipped":
            archs = f" ({', '.join(outcome.archs)})" if outcome.archs else ""
            took = f" in {outcome.elapsed_s:.1f} s" if outcome.status == "built" else ""
            say(f"{outcome.status:8} {outcome.name} for {outcome.platform}{archs}{took}")

    opened = open_project(project)
    named = platform or []
    for_kernels = [name for name in named if name.strip().lower() != _PLUGINS]
    wants_plugins = len(for_kernels) < len(named)
    outcomes = []
    if for_kernels or not named:
        builder = Builder(lambda recipe: _started(recipe.name, recipe.platform.name))
        outcomes = builder.build_project(opened, for_kernels, arch or (), op or (), finished)
    if wants_plugins or not (named or op):
        for outcome in _build_plugins(opened, required=wants_plugins):
            finished(outcome)
            outcomes.append(outcome)
    if json:
        print_json({"targets": [_target_document(outcome) for outcome in outcomes]})
    elif not outcomes:
        say(f"nothing to build: {opened.root} has no kernel source for these platforms")
    else:
        skips = ((each.platform, each.reason) for each in outcomes if each.status == "skipped")
        for name, reason in dict.fromkeys(skips):
            say(f"skipped  {name}: {reason}")
    failures = dict.fromkeys(str(each.reason) for each in outcomes if each.status == "failed")
    for reason in failures:
        print_error(reason)
    raise typer.Exit(1 if failures else 0)


def _target_document(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.name,
        "platform": outcome.platform,
        "status": outcome.status,
        "reason": outcome.reason,
        "path": outcome.path,
        "archs": outcome.archs,
        "elapsed_s": outcome.elapsed_s,
    }


def _started(name: str, platform: str) -> None:
    say(f"building {name} for {platform} ...", stderr=True)


def _build_plugins(project: Project, required: bool) -> Iterator[Outcome]:
    if not project.settings.sections.get("plugins"):
        if required:
            raise Error(f"{project.package} has no plugin", needs="[tool.opforge.plugins.NAME]")
        return
    from opforge.build.plugins import build_plugins  # Other projects do not pay for the import.

    for outcome in build_plugins(project, lambda name: _started(name, _PLUGINS)):
        missed = required and outcome.status == "skipped"
        yield dataclasses.replace(outcome, status="failed") if missed else outcome
