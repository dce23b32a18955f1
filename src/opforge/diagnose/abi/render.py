"""Words a diff for people, and for programs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from opforge.diagnose.abi.diff import Diff
from opforge.diagnose.abi.model import EFFECTS, Change, Use

MAX_WIDTH = 400
_HEADINGS = {
    "source": "Breaking: code that uses these may not compile",
    "meaning": "Breaking: code that uses these may behave differently",
    "binary": "Breaking: binaries that use these must be rebuilt",
    "none": "Compatible",
}


def diff_document(difference: Diff, uses: Sequence[Use] | None) -> dict[str, Any]:
    return {
        "changes": [_change_row(change) for change in difference.changes],
        "uses": [
            {"path": use.path, "line": use.line, **_change_row(use.change, where=False)}
            for use in uses or ()
        ],
        "unparsed": [
            {"release": side, "file": u.file, "line": u.line, "text": _cut(u.text)}
            for side, u in difference.unparsed
        ],
    }


def _change_row(change: Change, *, where: bool = True) -> dict[str, Any]:
    subject, before, after = change.subject, change.before, change.after
    row = {
        "change": change.change,
        "kind": subject.kind,
        "name": subject.name,
        "new_name": after.name if after and change.change in ("moved", "renamed") else None,
        "file": subject.file,
        "new_file": after.file if after else None,
        "breaking": change.breaking,
        "effect": change.effect,
        "detail": change.detail,
        "before": before.display or None if before else None,
        "after": after.display or None if after else None,
    }
    return row | {"line": subject.line or None} if where else row


def diff_lines(difference: Diff, limit: int | None) -> Iterator[str]:
    """At most `limit` entries under each heading."""
    for effect in EFFECTS:
        if changes := [change for change in difference.changes if change.effect == effect]:
            yield f"{_HEADINGS[effect]} ({len(changes)})"
            for change in changes[:limit]:
                subject = change.subject
                place = f"  ({subject.file}:{subject.line})" if subject.line else ""
                yield f"  {_headline(change)}{place}"
                yield from (f"      {line}" for line in _signatures(change))
            yield from _rest(changes, limit)
            yield ""
    yield from _unparsed(difference, limit)
    yield _summary(difference)


def use_lines(
    difference: Diff, uses: Sequence[Use], file_count: int, limit: int | None
) -> Iterator[str]:
    for use in uses:
        yield f"{use.path}:{use.line}: {_headline(use.change)}"
        yield f"    | {_cut(use.text)}"
        yield from (f"    {line}" for line in _signatures(use.change))
    if uses:
        yield ""
    yield from _unparsed(difference, limit)
    lines = len({(use.path, use.line) for use in uses})
    verdict = f"{_counted(lines, 'line')} to look at" if uses else "Nothing affected"
    yield f"{verdict} in {_counted(file_count, 'file')}. {_summary(difference)}"


def _headline(change: Change) -> str:
    subject, after = change.subject, change.after
    text = f"{change.change} {subject.kind} {subject.name}"
    if change.before and after and change.change in ("moved", "renamed"):
        if after.name != subject.name:
            text += f" -> {after.name}"
        elif after.file != subject.file:
            text += f" -> {after.file}"
    return f"{text}: {change.detail}" if change.detail else text


def _signatures(change: Change) -> Iterator[str]:
    before, after = change.before, change.after
    if before and after and change.change == "changed" and before.display != after.display:
        yield f"- {_cut(before.display)}"
        yield f"+ {_cut(after.display)}"
    elif change.subject.kind in ("function", "method") and change.change != "moved":
        yield f"  {_cut(change.subject.display)}"


def _unparsed(difference: Diff, limit: int | None) -> Iterator[str]:
    if difference.unparsed:
        yield f"Could not parse, so not compared ({len(difference.unparsed)})"
        for side, statement in difference.unparsed[:limit]:
            yield f"  {side} {statement.file}:{statement.line}: {_cut(statement.text, 120)}"
        yield from _rest(difference.unparsed, limit)
        yield ""


def _rest(items: Sequence[object], limit: int | None) -> Iterator[str]:
    if limit is not None and len(items) > limit:
        yield f"  ... and {len(items) - limit} more; --all lists them"


def _summary(difference: Diff) -> str:
    changes = difference.changes
    if not changes:
        return "No declaration changed."
    counts = ", ".join(f"{n} {word}" for word, n in Counter(c.change for c in changes).items())
    breaking = sum(change.breaking for change in changes)
    return f"{_counted(len(changes), 'change')}, {breaking} breaking: {counts}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _cut(text: str, width: int = MAX_WIDTH) -> str:
    return text if len(text) <= width else f"{text[:width]}..."
