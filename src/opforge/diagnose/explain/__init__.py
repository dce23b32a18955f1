"""Reads the log of a failed build or import, and says what caused it.

source.py decodes it, scan.py finds the alarming lines, diagnostic.py parses each, rules/ names
its cause, causes.py folds the errors together, and render.py words the result.
"""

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

# Parsing a line in its context takes hundreds of times as long as reading it. These counts of
# lines keep that work in proportion, even if a log holds nothing but errors.
_IN_FULL = 400
_NEW_AT_FIRST = 600
_NEW_PER_BLOCK = 2
_FINAL_BYTES = 30000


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
        caveats.append(f"{reader.skipped} more lines that may be errors were not examined")
    return Explanation(reader.causes.ranked(), caveats)


class _Reader:
    """Examines the first alarming lines in full; later, a repeated line goes where it went before."""

    def __init__(self) -> None:
        self.causes = Causes()
        self.skipped = 0
        self._log_start = ""
        self._examined = 0.0
        self._seen: dict[bytes, Group | None] = {}
        # Apart, so that a flood of harmless lines cannot use up the errors' share.
        self._allowance = {True: float(_NEW_AT_FIRST), False: float(_NEW_AT_FIRST)}
        self._continuations: dict[str, list[str]] = {}

    def read(self, window: Window) -> None:
        text, seen, allowance = window.text, self._seen, self._allowance
        self._log_start = self._log_start or text[:_START_BYTES].decode(errors="replace")
        for share in allowance:
            allowance[share] += _NEW_PER_BLOCK
        final = window.end - _FINAL_BYTES if window.last else window.end
        for start, end in window.alarms():
            shape = text[start:end].translate(None, b"0123456789")
            in_full = self._examined < _IN_FULL
            if not in_full and shape in seen:
                if group := seen[shape]:
                    group.count += 1
                continue
            if b": note: " in shape or (b": warning: " in shape and b"ld: " not in shape):
                continue
            is_error = b"rror:" in shape or b"rror " in shape
            cost = 1 + len(shape) / 400
            if in_full:
                self._examined += cost
            elif allowance[is_error] > 0:
                allowance[is_error] -= cost
            elif start < final:
                self.skipped += 1
                continue
            seen[shape] = self._examine(Diagnostic(window, start, end))

    def _examine(self, diagnostic: Diagnostic) -> Group | None:
        continuation = self._continuations.get(diagnostic.job, [])
        if diagnostic.line in continuation:
            continuation.remove(diagnostic.line)
            return None
        if diagnostic.severity is Severity.NONE:
            return None
        match = first_match(Facts(diagnostic, self._log_start))
        # An error that only an echo or a plain line introduces must be read in its own right.
        absorbs = match or diagnostic.severity in (Severity.ERROR, Severity.WARNING)
        self._continuations[diagnostic.job] = list(diagnostic.body) if absorbs else []
        return self.causes.add(diagnostic, match)
