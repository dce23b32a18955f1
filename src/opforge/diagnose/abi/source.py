"""C++ as text: encodings, comments, directives and tokens. Lines keep their numbers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opforge.diagnose.abi.patterns import possessive

# Every literal and comment matches even if it is never closed, which keeps scanning linear.
LITERAL = (
    r'(?<=R)"(?P<delimiter>[^\s()\\"]{0,16})\((?s:.*?)(?:\)(?P=delimiter)"|\Z)'
    r'|"(?:[^"\\\n]++|\\(?s:.))*+"?'
    r"|'(?:[^'\\\n]|\\.[^'\n]{0,9})'"
)
_COMMENT = possessive(
    rf"(?=[\"'/])(?:{LITERAL}|(?P<comment>//(?:[^\n\\]++|\\\n?)*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?))"
)
_DIRECTIVE = possessive(r"^[ \t]*+#[ \t]*+(\w*+)((?:[^\n\\]++|\\[ \t]*+\n|\\)*+)", re.MULTILINE)
_INCLUDE = re.compile(r'\s*([<"])([^>"\n]+)[>"]')
TOKEN = possessive(
    r"""[A-Za-z_$][\w$]*+|\.?\d(?:[eEpP][-+]|[\w.'])*+|"(?:[^"\\\n]++|\\.)*+"?"""
    r"""|'(?:[^'\\\n]|\\.[^'\n]{0,9})'|::|->|\.\.\.|\w++|[^\s\\]"""
)
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_CONSTANT_CONDITIONS = {
    "if 0": False,
    "if false": False,
    "ifndef __cplusplus": False,
    "if 1": True,
    "ifdef __cplusplus": True,
}


class Directive(NamedTuple):
    name: str
    text: str
    line: int


class Include(NamedTuple):
    path: str
    quoted: bool
    line: int


@dataclass(frozen=True)
class Source:
    code: str
    """Without comments and directives."""
    directives: tuple[Directive, ...]

    @property
    def includes(self) -> list[Include]:
        found = ((_INCLUDE.match(d.text), d.line) for d in self.directives if d.name == "include")
        return [Include(match[2], match[1] == '"', line) for match, line in found if match]


@dataclass
class _Condition:
    start: int
    """Where the current branch starts among the pieces of code."""
    dead: bool
    settled: bool
    """Whether a branch so far is certain to be taken."""
    hidden: bool = False


@dataclass
class _Branches:
    """Keeps every branch that could be compiled, if they can be read one after another."""

    every_branch: bool
    pieces: list[str] = field(default_factory=list)
    open: list[_Condition] = field(default_factory=list)

    @property
    def dead(self) -> bool:
        return any(condition.dead for condition in self.open)

    def add(self, code: str) -> None:
        shown = not any(condition.dead or condition.hidden for condition in self.open)
        self.pieces.append(code if shown else "\n" * code.count("\n"))

    def follow(self, name: str, text: str) -> None:
        if name in ("if", "ifdef", "ifndef"):
            if len(self.open) > 200:
                raise RecursionError
            value = _CONSTANT_CONDITIONS.get(f"{name} {text.strip()}")
            self.open.append(_Condition(len(self.pieces), value is False, value is True))
        elif name.startswith("el") and self.open:
            condition = self.open[-1]
            branch = "".join(self.pieces[condition.start :]).rstrip()
            whole = branch[-1:] in ";}" and branch.count("{") == branch.count("}")
            condition.hidden |= not (whole or self.every_branch)
            condition.start, condition.dead = len(self.pieces), condition.settled
        elif name == "endif" and self.open:
            self.open.pop()


def decode(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def preprocess(text: str, *, every_branch: bool = False) -> Source:
    """Nothing is expanded. Raises RecursionError if conditions nest absurdly deep."""
    text = _COMMENT.sub(_blank_comment, text)
    branches, directives = _Branches(every_branch), []
    position, line = 0, 1
    for match in _DIRECTIVE.finditer(text):
        code = text[position : match.start()]
        branches.add(code)
        line += code.count("\n")
        branches.follow(match[1], match[2])
        if not branches.dead:
            directives.append(Directive(match[1], match[2], line))
        breaks = match[2].count("\n")
        branches.pieces.append("\n" * breaks)
        position, line = match.end(), line + breaks
    branches.add(text[position:])
    return Source("".join(branches.pieces).replace("\\\n", "\n"), tuple(directives))


def _blank_comment(match: re.Match[str]) -> str:
    # A comment of several lines does not end a directive, so its line breaks are continuations.
    return " " + "\\\n" * match[0].count("\n") if match["comment"] else match[0]


def tokens(text: str) -> list[str]:
    return TOKEN.findall(text)


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def joined(words: list[str], renamed: Mapping[str, str]) -> str:
    """The form in which code is compared."""
    return " ".join([renamed.get(word, word) for word in words] if renamed else words)


def pretty(code: str) -> str:
    """Code on one line, as its author spaced it."""
    return re.sub(r"(?<=[(<]) | (?=[),])", "", " ".join(code.replace("\\\n", " ").split()))


def compact(code: str) -> str:
    """Joined tokens, spaced as people write types."""
    return re.sub(r"(?<![\w,]) | (?![\w$])", "", code.replace(" : ", "\0")).replace("\0", " : ")


def closing(words: list[str], start: int) -> int:
    """The index of the token that closes the bracket at `start`, or the length if none does."""
    opener, depth, index = words[start], 0, start
    while index < len(words):
        word = words[index]
        if word == "(" and opener == "<":
            index = closing(words, index)
        depth += (word == opener) - (word == _CLOSERS[opener])
        if not depth:
            return index
        index += 1
    return len(words)


def split_commas(words: list[str], *, angles: bool = True) -> Iterator[list[str]]:
    """Splits at the commas outside brackets. A `<` that is never closed is an operator."""
    start = index = 0
    while index < len(words):
        if words[index] == ",":
            yield words[start:index]
            start = index + 1
        elif words[index] == "<":
            if angles and (end := closing(words, index)) < len(words):
                index = end
            else:
                angles = False
        elif words[index] in _CLOSERS:
            index = closing(words, index)
        index += 1
    if start < len(words):
        yield words[start:]
