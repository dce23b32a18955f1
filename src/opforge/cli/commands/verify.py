import contextlib
import faulthandler
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.build.project import open_project
from opforge.cli.options import Device, Json, Operators, ProjectPath, require_torch
from opforge.cli.output import print_json, say
from opforge.errors import Error

if TYPE_CHECKING:
    from opforge.quality.verify import Result


def command(
    project: ProjectPath = None,
    device: Device = None,
    op: Operators = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OP=IMPL",
            help="Fail unless a real call of OP, under the current policy, runs IMPL. Repeatable. "
            "Without --op, only these operators are verified.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Check every implementation against the reference, forward and backward."""
    expectations = [_parse_expectation(text) for text in expect or ()]
    opened = open_project(project)
    require_torch("verify")
    from opforge.quality import verify
    from opforge.quality.cases import open_device
    from opforge.quality.subject import subjects
    from opforge.runtime.settings import check_choice, check_environment

    faulthandler.enable()
    results: list[Result] = []

    def report(*new: "Result") -> None:
        results.extend(new)
        for result in () if json else new:
            say(_line(result))

    with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        chosen = subjects(
            opened, [*(op or ()), *(name for name, _ in expectations)], open_device(device)
        )
        if not chosen:
            raise Error(f"{opened.root} has no operator", needs="a folder with an op.py")
        check_environment()
        by_name = {subject.operator.name: subject for subject in chosen}
        for name, impl in expectations:
            report(
                verify.expect(by_name[opened.operator(name).name], check_choice(impl, "--expect"))
            )
        for subject in chosen:
            # Said first, so that a kernel which crashes the process is named.
            say(f"verifying {subject.operator.name} ...", stderr=True)
            report(*verify.verify(subject))

    passed = all(result.ok for result in results)
    if json:
        print_json(
            {
                "ok": passed,
                "results": [_document(result) for result in results if not result.skipped],
                "skipped": [_document(result) for result in results if result.skipped],
            }
        )
    raise typer.Exit(0 if passed else 1)


def _parse_expectation(text: str) -> tuple[str, str]:
    name, _, impl = (part.strip() for part in text.partition("="))
    if not name or not impl:
        raise typer.BadParameter(f"{text!r} is not like rms_norm=vendor.cpu", param_hint="--expect")
    return name, impl


def _document(result: "Result") -> dict[str, object]:
    return {
        "op": result.op,
        "impl": result.impl,
        "ok": result.ok,
        "detail": result.detail,
        "calls": result.calls,
        "declined": result.declined,
        "skipped": result.skipped,
    }


def _line(result: "Result") -> str:
    status = "skip" if result.skipped else "ok" if result.ok else "FAIL"
    notes = [result.detail]
    if status == "ok":
        declined = f"declined some: {'; '.join(result.declined)}" if result.declined else ""
        notes = [f"{result.calls} call{'s' * (result.calls != 1)}", *notes, declined]
    return f"{status:4}  {result.op} {result.impl}: {', '.join(filter(None, notes))}"
