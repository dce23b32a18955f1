import contextlib
import functools
import itertools
import sys
from typing import Annotated

import typer

from opforge.cli.options import Device, Json, Operators, ProjectPath, require_torch
from opforge.cli.output import document, print_json, say
from opforge.project.model import open_project
from opforge.quality.results import Request, Result

_KEYS = ("op", "impl", "ok", "detail", "calls", "variants", "declined", "skipped")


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
    sanitize: Annotated[
        bool,
        typer.Option(
            "--sanitize", help="Run under AddressSanitizer, or on a GPU under compute-sanitizer."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Check every implementation against the reference, forward and backward."""
    expectations = tuple(_parse_expectation(text) for text in expect or ())
    open_project(project)  # A wrong path is refused without the wait for PyTorch.
    require_torch("verify")
    from opforge.quality import isolation
    from opforge.quality.sanitize import sanitized

    @functools.cache
    def announce(name: str) -> None:
        say(f"verifying {name} ...", stderr=True)

    request = Request(project, device, tuple(op or ()), expectations)
    results: list[Result] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr if json else sys.stdout))
        request, under = stack.enter_context(sanitized(request)) if sanitize else (request, None)
        tasks = isolation.run(
            request, lambda step: announce(step.result.op), keep_stdout_clear=json, under=under
        )
        for result in itertools.chain.from_iterable(tasks):
            results.append(result)
            if not json:
                say(_line(result))

    passed = all(result.ok for result in results)
    if json:
        ran = [document(result, *_KEYS) for result in results if not result.skipped]
        skipped = [document(result, *_KEYS) for result in results if result.skipped]
        print_json({"ok": passed, "results": ran, "skipped": skipped})
    raise typer.Exit(0 if passed else 1)


def _parse_expectation(text: str) -> tuple[str, str]:
    name, _, impl = (part.strip() for part in text.partition("="))
    if not name or not impl:
        raise typer.BadParameter(f"{text!r} is not like rms_norm=vendor.cpu", param_hint="--expect")
    return name, impl


def _line(result: Result) -> str:
    status = "skip" if result.skipped else "ok" if result.ok else "FAIL"
    notes = [result.detail]
    if status == "ok":
        declined = f"declined some: {'; '.join(result.declined)}" if result.declined else ""
        counts = {"call": result.calls, "variant": result.variants}
        counted = [f"{count} {word}{'s' * (count != 1)}" for word, count in counts.items() if count]
        notes = [*counted, *notes, declined]
    return f"{status:4}  {result.op} {result.impl}: {', '.join(filter(None, notes))}"
