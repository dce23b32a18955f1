"""Words an explanation for a terminal or as JSON."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from opforge.explain import Explanation
from opforge.explain.causes import Cause

_SHOWN_CAUSES = 5
_SHOWN_CHARACTERS = 500
_JSON_KEYS = ("kind", "summary", "fix", "count", "evidence", "own_code")


def as_json(explanation: Explanation) -> dict[str, Any]:
    causes = [{key: getattr(cause, key) for key in _JSON_KEYS} for cause in explanation.causes]
    return {
        "errors": explanation.errors,
        "causes": causes,
        "caveats": explanation.caveats,
        "suspects": explanation.suspects,
    }


def as_lines(explanation: Explanation) -> Iterator[str]:
    causes = explanation.causes
    if explanation.suspects:
        yield "No line is recognised as an error, but none says that the run succeeded."
        yield "If it failed, start with these:"
        yield from (f"   {_cut(line)}" for line in explanation.suspects)
    elif not causes:
        yield "No errors found."
    else:
        totals = f"{_counted(explanation.errors, 'error')}, {_counted(len(causes), 'cause')}."
        elsewhere = not explanation.caveats and all(cause.own_code is False for cause in causes)
        yield totals + (" None of the errors is in your own code." if elsewhere else "")
    for number, cause in enumerate(causes[:_SHOWN_CAUSES], start=1):
        yield ""
        yield f"{number}. {cause.kind} ({_counted(cause.count, 'error')})"
        yield from _describe(cause)
    if hidden := causes[_SHOWN_CAUSES:]:
        yield f"\n{_counted(len(hidden), 'more cause')}: --json lists them."
    for caveat in explanation.caveats:
        yield f"\nnote: {caveat}"


def _describe(cause: Cause) -> Iterator[str]:
    yield from _wrapped(
        "", "No rule knows this error." if cause.kind == "unknown" else cause.summary
    )
    shown = cause.excerpts[: 2 if cause.own_code is None else 1]
    for index, line in enumerate(line for excerpt in shown for line in excerpt):
        yield f"   {'' if index else 'log:':7}{_cut(line)}"
    if cause.where:
        yield f"   where: {cause.where}"
    yield from _wrapped("try:   ", cause.fix)


def _wrapped(label: str, text: str) -> list[str]:
    """A `command` stays on one line, so that it can be copied."""
    lines = textwrap.wrap(
        re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), text),
        width=100,
        initial_indent=f"   {label}",
        subsequent_indent=" " * (3 + len(label)),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def _cut(line: str) -> str:
    return line if len(line) <= _SHOWN_CHARACTERS else line[: _SHOWN_CHARACTERS - 3] + "..."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
