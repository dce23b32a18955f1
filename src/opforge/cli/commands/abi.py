import gc
from pathlib import Path
from typing import Annotated

import typer

from opforge.cli.options import Json
from opforge.cli.output import document, print_json, say

SHOWN = 40
"""Entries under one heading, without --all."""

command = typer.Typer(
    help="Say what an upgrade breaks, or whether a binary will load.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Everything = Annotated[
    bool, typer.Option("--all", help=f"List everything, not just {SHOWN} entries of each sort.")
]


@command.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A wheel, or a folder of headers.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The release to move to.")],
    used_by: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="List the lines of these sources that are affected, and fail only for those. "
            "Repeatable.",
        ),
    ] = None,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Compare what two releases' C++ headers declare, with the breaking changes first."""
    from opforge.diagnose.abi import render
    from opforge.diagnose.abi.diff import diff as compare
    from opforge.diagnose.abi.release import open_releases
    from opforge.diagnose.abi.uses import find_uses, read_sources

    gc.disable()  # Parsing makes millions of objects and no cycles, and the process is short.
    with open_releases(old, new) as releases:
        sources = read_sources(used_by or (), (old, new))
        difference = compare(*releases)
        uses = find_uses(sources, difference, *releases) if sources else None

    limit = None if everything else SHOWN
    if json:
        print_json(render.diff_document(difference, uses))
    elif uses is None:
        say("\n".join(render.diff_lines(difference, limit)))
    else:
        say("\n".join(render.use_lines(difference, uses, len(sources), limit)))
    harmed = any(change.breaking for change in difference.changes) if uses is None else uses
    raise typer.Exit(1 if harmed else 0)


@command.command()
def check(
    library: Annotated[
        Path, typer.Argument(metavar="LIBRARY", help="A shared library or a program.")
    ],
    against: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="In place of the installed frameworks: a folder to find libraries in, or a "
            "library that is loaded globally first. Repeatable.",
        ),
    ] = None,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Say whether a binary will load and run here. It is never loaded."""
    from opforge.diagnose.abi.check import check as examine

    verdict = examine(library, against or ())
    problems = verdict.problems
    if json:
        listed = [document(problem, "kind", "detail", "fix") for problem in problems]
        rest = document(verdict, "libraries", "gpu_archs", "notes")
        print_json({"ok": not problems, "problems": listed, **rest})
        raise typer.Exit(1 if problems else 0)

    shown = problems if everything else problems[:SHOWN]
    for problem, following in zip(shown, [*shown[1:], None], strict=False):
        say(f"{problem.kind}: {problem.detail}")
        if following is None or following.fix != problem.fix:
            say(f"  try: {problem.fix}")
    if len(shown) < len(problems):
        say(f"... and {len(problems) - len(shown)} more; --all lists them")
    if not problems:
        say(f"ok: {library} will load here")
    for note in verdict.notes:
        say(f"note: {note}")
    raise typer.Exit(1 if problems else 0)
