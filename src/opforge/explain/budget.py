"""Keeps the work in proportion to the log's size, even if it holds nothing but errors.

Examining a line in its context takes hundreds of times as long as reading it.
"""

import re

_IN_FULL = 400
_AT_FIRST = 500
_PER_BLOCK = 2

# Starting at the colon makes this search, which every alarming line meets, a quick one.
_LEVEL = re.compile(rb":(?:(?<=rror:)(?P<error>)|(?<=: note:)|(?<=: warning:))")
_GRAVE = re.compile(rb"fatal|Error |error [A-Z#]|cannot [fo]|undefined [rs]|Killed|denied|No space")
_COMMAND = re.compile(rb" -[IDWLf]\S+ -[IDWLfOc]")


class Budget:
    """Errors, grave lines and the rest have a share each, so that no flood starves another."""

    def __init__(self) -> None:
        self.skipped = 0
        """Errors that were refused."""
        self._in_full = float(_IN_FULL)
        self._shares = dict.fromkeys(("error", "grave", "other"), float(_AT_FIRST))

    @property
    def ample(self) -> bool:
        """Whether a line that was seen before is still worth examining again."""
        return self._in_full > 0

    def earn(self) -> None:
        for name in self._shares:
            self._shares[name] += _PER_BLOCK

    def admits(self, line: bytes, *, always: bool) -> bool:
        if level := _LEVEL.search(line):
            if level.lastgroup is None:
                return False
            share = "error"
        elif _GRAVE.search(line):
            share = "grave"
        elif _COMMAND.search(line):
            return False
        else:
            share = "other"
        cost = 1 + len(line) / 400
        if self.ample:
            self._in_full -= cost
        elif self._shares[share] > 0:
            self._shares[share] -= cost
        elif not always:
            self.skipped += share == "error"
            return False
        return True
