import enum
import itertools
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from opforge import platforms
from opforge.cli.output import print_json, say
from opforge.errors import Error
from opforge.platforms.environment import compose, read_defaults
from opforge.project.pyproject import nearest_pyproject


class Format(str, enum.Enum):
    sh = "sh"
    github = "github"
    json = "json"


def command(
    platform: Annotated[str, typer.Option(metavar="P", help="The platform to set up.")],
    project: Annotated[
        Path | None,
        typer.Argument(metavar="[PROJECT]", help="Default: the nearest project, if there is one."),
    ] = None,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="For eval, for $GITHUB_ENV, or as data.")
    ] = Format.sh,
    source: Annotated[
        list[Path] | None,
        typer.Option(metavar="SCRIPT", help="Take in what this bash script sets. Repeatable."),
    ] = None,
    conda: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Take in this conda environment, by name or folder."),
    ] = None,
) -> None:
    """Print a platform's environment, as in: eval "$(opforge env --platform cuda)"."""
    chosen = platforms.get(platform)
    defaults = _defaults(project).get(chosen.name, platforms.Environment())
    variables = compose(chosen, defaults, os.environ, conda, source or ())
    _warn_if_absent(chosen, variables)
    _warn_of_missing_paths(defaults)
    if format is Format.json:
        print_json(variables)
        return
    line = _for_shell if format is Format.sh else _for_github
    # A program reads this, so values keep their exact bytes.
    sys.stdout.buffer.write(os.fsencode("".join(line(*item) for item in variables.items())))


def _defaults(project: Path | None) -> dict[str, platforms.Environment]:
    """Only pyproject.toml is read, so a project needs no operators to use this command."""
    start = (project or Path()).expanduser().resolve()
    if not start.exists():
        raise Error(f"there is no project at {start}", fix="check the path")
    if found := nearest_pyproject(start):
        return read_defaults(found.settings.sections["env"], found.path)
    if project is None:
        return {}
    raise Error(
        f"{start} is not in an opforge project",
        needs="a pyproject.toml with a [tool.opforge.env.PLATFORM] table, there or above",
    )


def _warn_if_absent(platform: platforms.Platform, variables: dict[str, str | None]) -> None:
    """Not an error: the project's defaults are of use without the SDK."""
    applied = {name: value for name, value in (os.environ | variables).items() if value is not None}
    if platform.sdk and platform.home(applied) is None:
        say(f"warning: no {platform.sdk} was found, so its folders are left out", stderr=True)


def _warn_of_missing_paths(defaults: platforms.Environment) -> None:
    for name, paths in defaults.paths.items():
        for path in itertools.filterfalse(os.path.exists, paths):
            hint = "; variables are not filled in" if "$" in str(path) else ""
            say(f"warning: {path} does not exist, so it is left out of {name}{hint}", stderr=True)


def _for_shell(name: str, value: str | None) -> str:
    return f"unset {name}\n" if value is None else f"export {name}={shlex.quote(value)}\n"


def _for_github(name: str, value: str | None) -> str:
    """That file cannot remove a variable, so it is emptied."""
    text, end = value or "", "END"
    if "\n" not in text and "\r" not in text:
        return f"{name}={text}\n"
    while end in text:
        end += "_" * len(end)
    return f"{name}<<{end}\n{text}\n{end}\n"
