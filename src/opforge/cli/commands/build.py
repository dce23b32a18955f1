import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from opforge.build.builder import Outcome
from opforge.build.modes import Mode, choose_mode
from opforge.build.project import build_project, find_targets
from opforge.cli.options import Json, Operators, ProjectPath
from opforge.cli.output import document, print_error, print_json, say
from opforge.errors import Error
from opforge.packaging.stubs import STUB, is_current, write_stub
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
    into: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the libraries and their manifest into this folder of the package, for "
            "another build back end to pack.",
        ),
    ] = None,
    debug: Annotated[
        bool,
        typer.Option(
            "--debug", help="Build for a debugger. Calls run that until a build without this flag."
        ),
    ] = False,
    compile_commands: Annotated[
        bool,
        typer.Option("--compile-commands", help="Also write compile_commands.json, for clangd."),
    ] = False,
    json: Json = False,
) -> None:
    """Build the kernels for every platform whose toolchain is found, and any MindSpore plugins."""

    def finished(outcome: Outcome) -> None:
        if outcome.warnings:
            say(outcome.warnings, stderr=True)
        if not json and outcome.status != "skipped":
            say(f"{outcome.status:8} {outcome}")

    opened, named, archs, operators = open_project(project), platform or [], arch or [], op or []
    mode: Mode = "debug" if debug else "release"
    for_kernels = [name for name in named if name.strip().lower() != _PLUGINS]
    wants_plugins = len(for_kernels) < len(named)
    if compile_commands:  # First, since an editor helps most with a source that does not compile.
        from opforge.build.editor import write_compile_commands

        written = write_compile_commands(
            opened, find_targets(opened, for_kernels, archs, operators)
        )
        say(f"wrote {written}", stderr=True)
    _refresh_stub(opened)
    _note_undeclared(opened, operators)
    outcomes = []
    if into is not None:
        from opforge.packaging.contents import write_into
        from opforge.packaging.targets import read_targets

        given = {"platforms": for_kernels, "archs": archs}
        targets = read_targets({key: words for key, words in given.items() if words})
        outcomes = write_into(opened, targets, into, finished, operators, mode)
    elif for_kernels or not named:
        outcomes = build_project(
            opened, for_kernels, archs, operators, on_start=_started, on_finish=finished, mode=mode
        )
        for each in outcomes:
            if each.status != "skipped" or not debug:
                choose_mode(opened.operators[each.name], each.platform, mode)
    if into is None and (wants_plugins or not (named or op)):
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
        **document(outcome, "name", "platform"),
        "impl": None if outcome.platform == _PLUGINS else f"vendor.{outcome.target}",
        **document(outcome, "status", "reason", "path", "archs", "elapsed_s", "warnings"),
    }


def _refresh_stub(project: Project) -> None:
    """If it has one. The folder may be read-only, and the build itself reports a broken op.py."""
    with contextlib.suppress(Error):
        if project.home and (project.root / STUB).exists() and not is_current(project):
            say(f"wrote {write_stub(project, project.root)[0]}", stderr=True)


def _note_undeclared(project: Project, operators: list[str]) -> None:
    """The build itself reports a file that cannot be read."""
    with contextlib.suppress(Error, OSError):
        for folder in project.select(operators):
            for path, name in folder.undeclared().items():
                say(f"note: {path} is not built, since build.toml has no [{name}]", stderr=True)


def _started(title: str) -> None:
    say(f"building {title} ...", stderr=True)


def _build_plugins(project: Project, required: bool) -> Iterator[Outcome]:
    if not project.settings.sections.get("plugins"):
        if required:
            raise Error(f"{project.package} has no plugin", needs="[tool.opforge.plugins.NAME]")
        return
    # Other projects do not pay for the import.
    from opforge.frameworks.mindspore.passes.building import build_plugins

    for outcome in build_plugins(project, _started):
        missed = required and outcome.status == "skipped"
        yield dataclasses.replace(outcome, status="failed") if missed else outcome
