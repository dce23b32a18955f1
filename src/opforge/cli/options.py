"""Arguments and checks that several commands share."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from opforge.errors import Error

ProjectPath = Annotated[
    Path | None,
    typer.Argument(
        metavar="[PROJECT]",
        help="Default: the nearest project, else the built-in library.",
        show_default=False,
    ),
]
Operators = Annotated[
    list[str] | None, typer.Option("--op", metavar="NAME", help="Only this operator. Repeatable.")
]
Device = Annotated[
    str | None,
    typer.Option(metavar="D", help="A PyTorch device. Default: the accelerator, else cpu."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise Error(
            f"opforge {command} needs PyTorch, which is not installed", fix="pip install torch"
        )
