"""Reads the log of a failed build or import, and says what caused it.

source.py decodes it, margins.py takes off unknown prefixes, scan.py finds the alarming lines,
budget.py rations them, diagnostic.py parses each, rules/ names its cause, causes.py folds the
errors together, and render.py words the result.
"""

import re
from dataclasses import dataclass
from typing import BinaryIO

from opforge.explain.budget import Budget
from opforge.explain.causes import Cause, Causes, Group
from opforge.explain.diagnostic import Diagnostic, Severity
from opforge.explain.margins import Margins
from opforge.explain.rules import first_match
from opforge.explain.rules.facts import Facts
from opforge.explain.scan import Window, windows
from opforge.explain.source import Source

_START_BYTES = 64000
"""Versions and settings are looked for this far into the log, and beside each error."""
_SUCCESS = re.compile(
    rb"Successfully (?:installed|built)|Build succeeded|\[100%\] Built target"
    rb"|(?:Build files have been written|\[(\d+)/\1\] Linking|ninja: no work to do"
    rb"|(?<!failed, )\b\d+ passed\b(?!.*(?:fail|error))).*\s*\Z"
)
_FINAL_BYTES = 30000
"""This much of the log's end is examined, whatever came before."""
_LAST_LINES = 3
_FLOOD = 1000
"""While every block has more new errors than this, they are only counted."""


@dataclass(frozen=True)
class Explanation:
    causes: list[Cause]
    """The first cause first."""
    caveats: list[str]
    """What could not be read."""
    suspects: list[str]
    """If the log has no cause and does not end in success, the lines most likely to tell why."""

    @property
    def errors(self) -> int:
        return sum(cause.count for cause in self.causes)


def explain(log: BinaryIO) -> Explanation:
    source, reader = Source(log), _Reader()
    for window in windows(map(Margins().removed, source.blocks())):
        reader.read(window)
    caveats = [source.damage] if source.damage else []
    if not reader.log_start:
        caveats.append("the log is empty; compilers write to standard error, so save it with 2>&1")
    if reader.budget.skipped:
        caveats.append(f"{reader.budget.skipped} more errors were too many to examine")
    causes = reader.causes.ranked(reader.ends_well)
    return Explanation(causes, caveats, [] if causes or reader.ends_well else reader.suspects)


class _Reader:
    """Examines the first alarming lines in full. Later, a repeated line is only counted."""

    def __init__(self) -> None:
        self.causes = Causes()
        self.budget = Budget()
        self.ends_well = False
        self._flooded = False
        self.log_start = ""
        self._seen: dict[bytes, Group | None] = {}
        self._continuations: dict[str, list[str]] = {}
        self._complaint = ""
        self._last_lines: list[str] = []

    @property
    def suspects(self) -> list[str]:
        """The last line that speaks of a failure, though it is no error, and the log's end."""
        earlier = self._complaint and self._complaint not in self._last_lines
        return [self._complaint, *self._last_lines] if earlier else self._last_lines

    def read(self, window: Window) -> None:
        text, seen, budget = window.text, self._seen, self.budget
        self.log_start = self.log_start or text[:_START_BYTES].decode(errors="replace")
        self.ends_well = window.last and _SUCCESS.search(text[-1000:]) is not None
        if window.last:
            self._last_lines = window.last_lines(_LAST_LINES)
        budget.earn()
        if self._flooded and not window.last:
            errors = text.count(b"rror:", window.start, window.end)
            if errors > _FLOOD:
                budget.skipped += errors
                return
        final = window.end - _FINAL_BYTES if window.last else window.end
        skipped_before = budget.skipped
        for start, end in window.alarms():
            shape = text[start:end].translate(None, b"0123456789")
            if shape in seen and not budget.ample:
                if group := seen[shape]:
                    group.count += 1
            elif budget.admits(shape, always=start >= final):
                seen[shape] = self._examine(Diagnostic(window, start, end))
        self._flooded = budget.skipped - skipped_before > _FLOOD

    def _examine(self, diagnostic: Diagnostic) -> Group | None:
        diagnostic = diagnostic.exception or diagnostic
        continuation = self._continuations.get(diagnostic.job, [])
        if diagnostic.line in continuation:
            continuation.remove(diagnostic.line)
            return None
        if diagnostic.severity is Severity.NONE:
            return None
        match = first_match(Facts(diagnostic, self.log_start))
        if match and not match.rule.kind:
            return None
        if diagnostic.complains:
            self._complaint = diagnostic.line
        if diagnostic.marked or (match and diagnostic.severity is Severity.PLAIN):
            self._continuations[diagnostic.job] = list(diagnostic.body)
        return self.causes.add(diagnostic, match)
