from typing import Annotated

import typer

from opforge.cli.options import Json
from opforge.cli.output import print_json, say
from opforge.errors import Error


def command(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A log file, or - for standard input.")],
    json: Json = False,
) -> None:
    """Say what caused a failed build or import, and what to try."""
    from opforge.explain import explain
    from opforge.explain.render import as_json, as_lines

    try:
        with open(0 if log == "-" else log, "rb", closefd=log != "-") as stream:
            explanation = explain(stream)
    except OSError as error:
        raise Error(
            f"cannot read {log}: {error.strerror}",
            fix="name a log file, or pipe one in: COMMAND 2>&1 | opforge explain -",
        ) from None
    if json:
        print_json(as_json(explanation))
    else:
        say("\n".join(as_lines(explanation)))
