import shlex
from pathlib import Path
from typing import Annotated

import typer

from opforge.cli.options import Json
from opforge.cli.output import print_json, say
from opforge.cli.scaffold import create_project


def command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    json: Json = False,
) -> None:
    """Start a working project, whose package is named after DIR."""
    package = create_project(directory)
    if json:
        print_json({"package": package, "path": directory.resolve()})
    else:
        say(f"created {directory}, with the operator {package}::scale_add")
        say(f"next: opforge verify {shlex.quote(str(directory))}")
