"""Reads the log of a failed build or import, and says what caused it.

source.py decodes it, scan.py finds the alarming lines, diagnostic.py parses each, rules/ names
its cause, causes.py folds the errors together, and render.py words the result.
"""

import re
from dataclasses import dataclass
from typing import BinaryIO

from opforge.diagnose.explain.causes import Cause, Causes, Group
from opforge.diagnose.explain.diagnostic import Diagnostic, Severity
from opforge.diagnose.explain.rules import first_match
from opforge.diagnose.explain.rules.facts import Facts
from opforge.diagnose.explain.scan import Window, windows
from opforge.diagnose.explain.source import Source

_START_BYTES = 64000
"""Versions and settings are looked for this far into the log, and beside each error."""
_LEVEL = re.compile(rb":(?:(?<=rror:)()|(?<=: note:)|(?<=: warning:))")
_SUCCESS = re.compile(rb"Successfully (?:installed|built)|Build succeeded|\[100%\] Built target")

# Parsing a line in its context takes hundreds of times as long as reading it. These counts of
# lines keep that work in proportion, even if a log holds nothing but errors.
_IN_FULL = 400
_NEW_AT_FIRST = 600
_NEW_PER_BLOCK = 2
_FINAL_BYTES = 30000
_FLOOD = 1000
"""While every block has more new errors than this, they are only counted."""


@dataclass(frozen=True)
class Explanation:
    causes: list[Cause]
    """The first cause first."""
    caveats: list[str]
    """What could not be read."""

    @property
    def errors(self) -> int:
        return sum(cause.count for cause in self.causes)


def explain(log: BinaryIO) -> Explanation:
    source, reader = Source(log), _Reader()
    for window in windows(source.blocks()):
        reader.read(window)
    caveats = [source.damage] if source.damage else []
    if reader.skipped:
        caveats.append(f"{reader.skipped} more errors were too many to examine")
    return Explanation(reader.causes.ranked(reader.ends_well), caveats)


class _Reader:
    """Examines the first alarming lines in full; later, a repeated line goes where it went before."""

    def __init__(self) -> None:
        self.causes = Causes()
        self.skipped = 0
        self.ends_well = False
        self._flooded = False
        self._log_start = ""
        self._in_full = float(_IN_FULL)
        self._seen: dict[bytes, Group | None] = {}
        # Apart, so that a flood of harmless lines cannot use up the errors' share.
        self._allowance = dict.fromkeys(("error", "other"), float(_NEW_AT_FIRST))
        self._continuations: dict[str, list[str]] = {}

    def read(self, window: Window) -> None:
        text, seen, allowance = window.text, self._seen, self._allowance
        self._log_start = self._log_start or text[:_START_BYTES].decode(errors="replace")
        for share in allowance:
            allowance[share] += _NEW_PER_BLOCK
        self.ends_well = window.last and _SUCCESS.search(text[-1000:]) is not None
        final = window.end - _FINAL_BYTES if window.last else window.end
        errors = text.count(b"rror:", window.start, window.end)
        if self._flooded and errors > _FLOOD and not window.last:
            self.skipped += errors
            return
        skipped_before = self.skipped
        for start, end in window.alarms():
            shape = text[start:end].translate(None, b"0123456789")
            if self._in_full <= 0 and shape in seen:
                if group := seen[shape]:
                    group.count += 1
            elif self._may_examine(shape, start >= final):
                seen[shape] = self._examine(Diagnostic(window, start, end))
        self._flooded = self.skipped - skipped_before > _FLOOD

    def _may_examine(self, shape: bytes, final: bool) -> bool:
        if not (level := _LEVEL.search(shape)):
            share = "other"
        elif level[1] is not None:
            share = "error"
        else:
            return False
        cost = 1 + len(shape) / 400
        if self._in_full > 0:
            self._in_full -= cost
        elif self._allowance[share] > 0:
            self._allowance[share] -= cost
        elif not final:
            self.skipped += share == "error"
            return False
        return True

    def _examine(self, diagnostic: Diagnostic) -> Group | None:
        continuation = self._continuations.get(diagnostic.job, [])
        if diagnostic.line in continuation:
            continuation.remove(diagnostic.line)
            return None
        if diagnostic.severity is Severity.NONE:
            return None
        match = first_match(Facts(diagnostic, self._log_start))
        if match or diagnostic.severity is not Severity.PLAIN:
            self._continuations[diagnostic.job] = list(diagnostic.body)
        return self.causes.add(diagnostic, match)
