import dataclasses
from typing import Annotated

import typer

from opforge.build.builder import Builder, Outcome
from opforge.build.project import open_project
from opforge.build.recipe import Recipe
from opforge.cli.options import Json, Operators, ProjectPath
from opforge.cli.output import print_error, print_json, say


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
    """Build the kernels for every platform whose toolchain is found."""

    def started(recipe: Recipe) -> None:
        say(f"building {recipe.name} for {recipe.platform.name} ...", stderr=True)

    def finished(outcome: Outcome) -> None:
        if not json and outcome.status != "skipped":
            archs = f" ({', '.join(outcome.archs)})" if outcome.archs else ""
            took = f" in {outcome.elapsed_s:.1f} s" if outcome.status == "built" else ""
            say(f"{outcome.status:8} {outcome.name} for {outcome.platform}{archs}{took}")

    opened = open_project(project)
    outcomes = Builder(started).build_project(
        opened, platform or (), arch or (), op or (), finished
    )
    if json:
        print_json({"targets": [dataclasses.asdict(outcome) for outcome in outcomes]})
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
