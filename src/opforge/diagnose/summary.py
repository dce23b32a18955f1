"""The few lines of a failed build's log that its error message shows."""

import io


def summarize_failure(log: str) -> str:
    """The first error with the source that it quotes, then its cause and fix if a rule knows it."""
    from opforge.diagnose.explain import explain
    from opforge.diagnose.explain.lines import read_line

    causes = explain(io.BytesIO(log.encode(errors="backslashreplace"))).causes
    if not causes:
        lines = (line.encode(errors="backslashreplace") for line in log.strip().splitlines()[:3])
        return "\n".join(read_line(line[:1000]).text for line in lines)
    first = causes[0]
    advice = [] if first.kind == "unknown" else [first.summary, first.fix]
    return "\n".join([*first.excerpt, *advice])
