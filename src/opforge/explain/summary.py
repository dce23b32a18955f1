"""The few lines of a failed build's log that its error message shows."""

import io
import os

from opforge.explain import explain
from opforge.explain.lines import read_line


def summarize_failure(log: str) -> str:
    """The first error with the source that it quotes, then its cause and fix if a rule knows it."""
    data = os.fsencode(log)
    causes = explain(io.BytesIO(data)).causes
    if not causes:
        return "\n".join(read_line(line[:1000]).text for line in data.strip().splitlines()[:3])
    first = causes[0]
    advice = [] if first.kind == "unknown" else [first.summary, first.fix]
    return "\n".join([*first.excerpt, *advice])
