"""The failures that opforge expects, and the one shape that their messages have."""

from collections.abc import Collection, Iterable


class Error(Exception):
    """An expected failure. The message says what was needed, what was found and what to try."""

    def __init__(self, summary: str, *, needs: str = "", found: str = "", fix: str = "") -> None:
        parts = (("needs:", needs), ("found:", found), ("try:  ", fix))
        details = [
            f"  {label} " + text.replace("\n", "\n" + " " * 9) for label, text in parts if text
        ]
        super().__init__("\n".join([summary, *details]))


class ArgumentError(Error):
    """A call's arguments break the operator's contract."""


class BuildError(Error):
    """A kernel did not compile or link, or its library cannot be loaded."""


class KernelError(Error):
    """A kernel reported a failure."""


class Unavailable(Error):
    """Something that may be absent is absent. The message is one line, fit to show as a reason."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """What to try instead of a misspelt name."""
    import difflib

    names = sorted(set(known))
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else ""


def check_known(names: Iterable[str], known: Collection[str], problem: str) -> None:
    """Raise Error for a name that is not known. In `problem`, {} stands for that name."""
    for name in names:
        if name not in known:
            raise Error(repr(name).join(problem.rsplit("{}", 1)), fix=suggestion(str(name), known))
