from typing import Annotated

import typer

from opforge.cli.options import ProjectPath
from opforge.cli.output import say
from opforge.errors import Error
from opforge.packaging.stubs import IMPORT, STUB, is_current, write_stub
from opforge.project.model import open_project


def command(
    project: ProjectPath = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and fail if the stub is out of date.")
    ] = False,
) -> None:
    """Write the type stub from which mypy and editors learn the operators."""
    opened = open_project(project)
    if is_current(opened):
        say(f"{opened.root / STUB} is up to date")
    elif check:
        raise Error(f"{opened.root / STUB} is out of date", fix="run opforge stubs")
    else:
        say(f"wrote {write_stub(opened, opened.root)[0]}")
    init = opened.root / "__init__.py"
    if not (init.is_file() and b"_operators" in init.read_bytes()):
        say(f"add this to {init}:\n\nfrom typing import TYPE_CHECKING\n\n{IMPORT}")
