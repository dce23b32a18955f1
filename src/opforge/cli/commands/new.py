import shlex
from pathlib import Path
from typing import Annotated

import typer

from opforge.cli.options import Json
from opforge.cli.output import print_json, say
from opforge.cli.scaffold import create_project


def command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    platform: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="Add a kernel skeleton for this platform. Repeatable."),
    ] = None,
    json: Json = False,
) -> None:
    """Start a working project, whose package is named after DIR."""
    package = create_project(directory, platform or ())
    if json:
        print_json({"package": package, "path": directory.resolve()})
    else:
        say(f"created {directory}, with the operator {package}::scale_add")
        say(f"next: opforge verify {shlex.quote(str(directory))}")
