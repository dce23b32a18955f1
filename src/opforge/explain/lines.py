"""Takes off what CI systems, Docker, pip and launchers put before each line."""

import re
from typing import NamedTuple

_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z|[+-]\d\d:?\d\d| UTC| [AP]M)?"
_TIME = rf"(?:(?:\d{{4}}[-/]\d\d[-/]\d\d|[A-Z][a-z]{{2}} [ \d]\d|\d\d-\d\d)[T _])?{_CLOCK}"

# Each names the job that printed the line, so that interleaved jobs can be told apart.
_JOBS = (
    r"[^\t]{1,100}\t[^\t]{1,100}\t(?=\d{4}-)",  # gh run view --log
    r"#\d{1,4}(?= )",  # Docker BuildKit
    r"\[(?:rank|default|job|worker)?[ -]?\d{1,5}\]:",  # torchrun
    r"\[\d+,\d+\]<std(?:out|err)>:",  # mpirun
    r"\([\w .:-]{0,60}pid=\d+[^)]{0,40}\)",  # Ray, vLLM
    r"[A-Za-z][\w.-]{0,60} +\|(?= |$)",  # Docker Compose
    r"[\w.-]{1,60} (?![\w-]{0,20}make\[)[\w.-]{1,60}\[\d+\]:",  # journalctl
    r"\d{1,3}>",  # MSBuild
    r"[a-z][\w.+-]{2,60}>(?= )",  # Nix
    r"\d{1,4}:(?= )",  # srun, CTest
    r"\[(?!(?i:err|fatal|warn|winerror|end of))[A-Za-z][\w./ -]{0,40}\](?= )",
)
_DECORATIONS = (
    rf"(?:ERROR|CRITICAL|(?P<mild>WARNING|INFO|DEBUG)) {_TIME} \[?[\w./]+:\d+\]",  # vLLM
    r"\| (?:(?P<loud>ERROR|CRITICAL)|(?P<quiet>WARNING|INFO|DEBUG)) *\|(?: \S+ -)?",  # loguru
    r"(?:- [\w.]{1,60} )?- (?P<grave>ERROR|CRITICAL) -",  # logging
    r"\[[!*+>-]\]|[\u26d4\u274c\u2717\u2718\U0001f6a8]",  # marks and emoji
    rf"\[{_TIME}(?: [A-Z]{{2}}\d+)*\]:?",
    rf"{_TIME}(?: \d\d[OE]\+?| std(?:out|err) [FP]|:)?(?= |$)",
    r"\[ *\d+\.\d+s?\]|\d{1,6}\.\d{1,3}s?(?= |$)",  # seconds since the start
    r"##\[\w+\]|::error::",
    r"[│┃>\xd7](?= |$)|╰─[>▶]|[├╰]─▶",  # pip, uv, quoted mail
    r"-->(?=[ A-Z])|-(?= \w+Error: )|= note:",
    r"npm (?:ERR!|error)|remote:|E(?=   )|DEBUG(?= )|\[?std(?:out|err)[\]:]",
)
_PREFIX = re.compile(rf"\s*(?:(?P<job>{'|'.join(_JOBS)})|{'|'.join(_DECORATIONS)}) ?")
# Colour codes whose escape character was spelt out or lost on the way through a browser.
_PASTED_COLOUR = re.compile(
    r"(?:\^\[|ESC|\\x1b|\\033|\\e|[␛←�])\[[\d;]{0,20}[mK]|\[\d[\d;]{0,20}m(?:\[K)?"
)
_MARKDOWN = re.compile(r"^( *)(?:```\w*|(\*\*|`+)((?:(?!\2).)+)\2)$")
"""A code fence, or a whole line in bold or backticks."""
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ufeff]"
)


class Line(NamedTuple):
    job: str
    text: str
    """With its indent."""
    mild: bool
    """A logger's prefix gave it a level below error."""
    grave: bool
    """A logger's prefix called it an error."""


def read_line(raw: bytes) -> Line:
    text = raw.decode(errors="replace")
    if "[" in text:
        text = _PASTED_COLOUR.sub("", text)
    if not text.isprintable():
        text = _INVISIBLE.sub("", text).replace("\xa0", " ")
    job, start, mild, grave = "", 0, False, False
    for _ in range(8):
        if not (prefix := _PREFIX.match(text, start)):
            break
        job += prefix["job"] or ""
        mild |= bool(prefix["mild"] or prefix["quiet"])
        grave |= bool(prefix["grave"] or prefix["loud"])
        start = prefix.end()
    text = text[start:].rstrip().removesuffix(" │").rstrip()
    if text.endswith(("`", "**")) or "```" in text:
        text = _MARKDOWN.sub(r"\1\3", text)
    return Line(job, text, mild, grave)
