"""The few lines of a failed build's log that its error message shows."""

import re

_ERROR = re.compile(r"\b(error|fatal|undefined reference|cannot find)\b", re.IGNORECASE)


def summarize_failure(log: str) -> str:
    """The first error, with the source line that the compiler quotes under it."""
    lines = log.splitlines()
    first = next((index for index, line in enumerate(lines) if _ERROR.search(line)), 0)
    shown = lines[first : first + 1]
    for line in lines[first + 1 : first + 4]:
        if not line.startswith(" "):
            break
        shown.append(line)
    return "\n".join(shown)
