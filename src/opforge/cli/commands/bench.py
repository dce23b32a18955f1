import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.cli.options import Device, Json, Operators, ProjectPath, require_torch
from opforge.cli.output import document, print_json, print_table, say
from opforge.contract.dtypes import BY_NAME
from opforge.errors import Error, suggestion
from opforge.project.model import open_project

if TYPE_CHECKING:
    from opforge.quality.bench import Row

_KEYS = ("op", "case", "direction", "candidate", "ours")
_MEASURES = ("median_us", "spread", "wall_us", "gigabytes_per_s")


def command(
    project: ProjectPath = None,
    device: Device = None,
    op: Operators = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="T", help="Repeatable. Default: bfloat16, and float32 too on the CPU."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=2, help="Interleaved rounds of timing.")] = 15,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results.")] = None,
    json: Json = False,
) -> None:
    """Time each operator beside eager PyTorch, torch.compile, its peers and a copy."""
    for name in set(dtype or ()) - BY_NAME.keys():
        raise typer.BadParameter(f"{name!r}; {suggestion(name, BY_NAME)}", param_hint="--dtype")
    opened = open_project(project)
    require_torch("bench")
    from opforge.quality import plot as plotting
    from opforge.quality.bench import bench
    from opforge.quality.cases import open_device
    from opforge.quality.subject import subjects
    from opforge.quality.timing import describe_machine

    if plot:
        plotting.check_plot(plot)
    target = open_device(device)
    names = dtype or (["float32", "bfloat16"] if target.type == "cpu" else ["bfloat16"])
    machine = describe_machine(target)
    note = functools.cache(functools.partial(say, stderr=True))  # Each note is said once.
    groups = []
    with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        say(machine)
        for subject in subjects(opened, op or (), target):
            if subject.contract.backward_of and not op:
                continue  # Timed as the backward pass of its operator.
            for rows in bench(subject, [BY_NAME[name] for name in names], note, rounds):
                groups.append(rows)
                _print_group(rows)
    if not groups:
        raise Error(
            "there was nothing to time", fix="add @NAME.benchmarks or @NAME.samples to op.py"
        )
    if plot:
        plotting.draw(groups, machine, plot)
    if json:
        results = [document(row, *_KEYS, *_MEASURES) for rows in groups for row in rows]
        print_json({"machine": machine, "results": results})


def _print_group(rows: Sequence["Row"]) -> None:
    first = rows[0]
    say(f"\n{first.op} {first.direction}, {first.case}")
    print_table(
        ["", "median us", "spread", "wall us", "GB/s", f"x {first.candidate}"],
        [
            [
                row.candidate,
                f"{row.median_us:9.1f}",
                f"{row.spread:6.1%}",
                f"{row.wall_us:7.1f}",
                f"{row.gigabytes_per_s:4.0f}",
                f"{row.median_us / first.median_us:6.2f}",
            ]
            for row in rows
        ],
    )
