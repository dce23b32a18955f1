"""The few lines of a failed build's log that its error message shows."""

import io
import os

from opforge.explain import explain
from opforge.explain.lines import read_line

_SHOWN_ERRORS = 8


def summarize_failure(log: str, *, kernel: bool = False) -> str:
    """The errors with the source that they quote, and the cause and fix where a rule knows them.

    With `kernel`, the log is of opforge's own compile or link, so a fix names keys of build.toml.
    """
    data = os.fsencode(log)
    explanation = explain(io.BytesIO(data))
    if not explanation.causes:
        return "\n".join(read_line(line[:1000]).text for line in data.strip().splitlines()[:3])
    lines: list[str] = []
    room = _SHOWN_ERRORS
    for cause in explanation.causes:
        excerpts = cause.excerpts[:room]
        room -= len(excerpts)
        lines += [line for excerpt in excerpts for line in excerpt]
        if excerpts and cause.kind != "unknown":
            lines += filter(None, [cause.summary, cause.kernel_fix if kernel else cause.fix])
    if hidden := explanation.errors - (_SHOWN_ERRORS - room):
        lines.append(f"... and {hidden} more error{'s' * (hidden > 1)}")
    return "\n".join(lines)
