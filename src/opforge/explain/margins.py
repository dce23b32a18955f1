"""Takes off a line prefix that lines.py does not know, by learning it from the log."""

import re

from opforge.explain.lines import read_line

# Their tools print these at the start of a line, so whatever comes before them is a prefix.
_OPENINGS = (b"Traceback (most recent", b'  File "', b"CMake Error", b"In file included from")
_MAX_BYTES = 200
_MAX_MARGINS = 4
_LEVEL = re.compile(rb"(?i)warn|err|fatal|\b[WEF]\d{4}")
"""A prefix with a logger's level in it tells how grave its lines are, and stays."""


class Margins:
    """Remembers the prefixes of earlier blocks, since a traceback can span two."""

    def __init__(self) -> None:
        self._known: list[re.Pattern[bytes]] = []

    def removed(self, block: bytes) -> bytes:
        block = b"\n" + block
        for known in self._known:
            block = known.sub(b"\n", block)
        for opening in _OPENINGS:
            first = block.find(opening)
            for last in (False, True) if first >= 0 else ():
                margin = _margin(block, block.rfind(opening) if last else first)
                if margin and len(self._known) < _MAX_MARGINS:
                    self._known.append(margin)
                    block = margin.sub(b"\n", block)
        return block[1:]


def _margin(block: bytes, at: int) -> re.Pattern[bytes] | None:
    """What the line has before `at`, with any numbers, if the next line has it too."""
    prefix = block[block.rfind(b"\n", 0, at) + 1 : at].rstrip()
    unknown = len(prefix) <= _MAX_BYTES and read_line(prefix + b" x").text.strip() != "x"
    if not unknown or _LEVEL.search(prefix):
        return None
    margin = re.compile(b"\n" + rb"\d+".join(map(re.escape, re.split(rb"\d+", prefix))) + b" ?")
    return margin if margin.match(block, block.find(b"\n", at)) else None
