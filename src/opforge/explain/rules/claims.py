"""Reads what a sentence says of which tool, for the checks that each project words its own way.

"Sorry, GCC 9 or newer is needed" and "minimum gcc version: 9" both claim `compiler old`.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from opforge import toml

_REACH = 48
"""A predicate is about the nearest subject in its sentence, if it is within so many characters."""

_OPENING = re.compile(r"^CMake Error(?: (?:at|in) .{1,400}?(?:\)|\.txt))?:")
_FOLDERS = re.compile(
    r"(?<![^\s'(=\[])(?:https?://\S+|(?![A-Z+]+/[A-Z])[^\s'(=\[]{0,300}[/\\](?=[\w.+-]))"
)
"""The folders in a path name no subject. GCC/MSVC is not a path."""
_SENTENCE_END = re.compile(r"(?<!\.)[.!;] |[\u3002\uff01]")


def claims(message: str) -> str:
    """A line for each: the kind of subject, the kind of predicate, and the subject's own words."""
    prose = _FOLDERS.sub("/", _OPENING.sub("", message))
    return "\n".join(claim for each in _SENTENCE_END.split(prose) for claim in _claims(each))


def _claims(sentence: str) -> Iterator[str]:
    predicates = list(_cues("predicates").finditer(sentence))
    subjects = list(_cues("subjects").finditer(sentence)) if predicates else []
    for predicate in predicates if subjects else ():
        subject = min(subjects, key=functools.partial(_gap, predicate))
        if _gap(predicate, subject) <= _REACH:
            yield f"{subject.lastgroup} {predicate.lastgroup} {subject[0]}"


def _gap(one: re.Match[str], other: re.Match[str]) -> int:
    return max(one.start() - other.end(), other.start() - one.end(), 0)


@functools.cache
def _cues(table: str) -> re.Pattern[str]:
    cues = toml.loads(Path(__file__).with_name("cues.toml").read_text("utf-8"))[table]
    kinds = "|".join(f"(?P<{kind}>{'|'.join(patterns)})" for kind, patterns in cues.items())
    return re.compile(rf"(?<![\w/.-])(?:{kinds})(?![a-z_])", re.IGNORECASE | re.ASCII)
