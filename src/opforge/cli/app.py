"""Finds the commands, and turns expected failures into short messages."""

import importlib
import pkgutil
import sys

import typer

import opforge
from opforge.cli import commands
from opforge.cli.output import print_error, print_json


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"opforge {opforge.__version__}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version."
    ),
) -> None:
    """Write native ML operators without framework headers, and know what ran."""


def make_app(first_argument: str = "") -> typer.Typer:
    """Only the command that was asked for is imported, unless help must list them all."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [first_argument] if first_argument in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    arguments = sys.argv[1:]
    try:
        if sys.platform != "linux":
            raise opforge.Error(f"opforge runs on Linux only, and this is {sys.platform}")
        make_app(*arguments[:1])(arguments, prog_name="opforge")
    except opforge.Error as error:
        print_error(str(error))
        if "--json" in arguments:
            print_json({"error": str(error)})
        sys.exit(1)
