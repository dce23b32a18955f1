import dataclasses
import os
import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from opforge.cli.options import Json
from opforge.cli.output import document, print_json, say
from opforge.deps.locate import absolute, copy_in, named_folder
from opforge.deps.recipe import find_recipe
from opforge.errors import Error
from opforge.project.pyproject import nearest_pyproject

command = typer.Typer(help="Get the native libraries that kernels link.", no_args_is_help=True)


def _plain(text: str | None) -> str | None:
    if text is not None and (not text.strip() or text.strip().startswith("-")):
        raise typer.BadParameter("it cannot be empty or start with -")
    return text and text.strip()


def _branch(text: str | None) -> str | None:
    if text and (odd := set(text.strip()) & set(" ~^:?*[\\")):
        raise typer.BadParameter(f"git allows no {min(odd)!r} in the name of a branch")
    return _plain(text)


@command.command()
def install(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="rccl, nccl, cublaslt, cutlass, or a project's own recipe."
        ),
    ],
    custom_branch: Annotated[
        str | None,
        typer.Option(
            metavar="B",
            callback=_branch,
            help="Build this branch, tag or commit, even if the system has a copy.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="URL", callback=_plain, help="The git repository to build from."),
    ] = None,
    prefix: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a source build is installed.")
    ] = None,
    json: Json = False,
) -> None:
    """Choose the system's copy of a library, else build it from source."""
    from opforge.deps.install import install
    from opforge.deps.prefix import INTERRUPTS

    def note(line: str) -> None:
        say(line, stderr=True)

    def stop(number: int, frame: object) -> NoReturn:
        raise Error(f"the install of {name} was stopped by {signal.Signals(number).name}")

    home, own_recipes = _project_recipes()
    recipe = find_recipe(name, own_recipes)
    where = _repository(source, Path()) if source else _repository(recipe.source, home)
    recipe = dataclasses.replace(recipe, source=where, branch=custom_branch or recipe.branch)
    for number in INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, stop)
    installed = install(recipe, prefix, custom_branch is not None, note)

    folder = installed.library.parent if recipe.library else installed.library
    if installed.origin == "system" and (source or prefix):
        note("the system has a copy, so nothing was built; --custom-branch forces a build")
    if named := named_folder(recipe):
        found = copy_in(recipe, named)
        if not (found and found.path.samefile(installed.library)):
            note(f"warning: {recipe.variable} is {named}, and overrides this until you change it")
    if json:
        described = document(installed, "origin", "library", "commit")
        print_json({**described, "env": {recipe.variable: folder}})
    else:
        commit = f" at {installed.commit[:12]}" if installed.commit else ""
        note(f"{recipe.name}: {installed.library} ({installed.origin}{commit})")
        say(f"export {recipe.variable}={shlex.quote(str(folder))}")


def _project_recipes() -> tuple[Path, Mapping[str, Any]]:
    """Only pyproject.toml is read, so a project needs no operators to use this command."""
    if (found := nearest_pyproject(Path.cwd())) is None:
        return Path(), {}
    return found.path.parent, found.settings.sections["deps"]


def _repository(text: str, base: Path) -> str:
    """A URL as it is, and a local path made absolute."""
    if not text or ":" in text.partition("/")[0]:
        return text
    return str(absolute(base / os.path.expanduser(text)))
