"""Reads a user's source file for the names that it mentions, and how."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from opforge.diagnose.abi.model import Declaration
from opforge.diagnose.abi.parse import parse
from opforge.diagnose.abi.patterns import possessive
from opforge.diagnose.abi.source import (
    LITERAL,
    closing,
    decode,
    preprocess,
    split_commas,
    tokens,
    word_set,
)
from opforge.errors import Error

MAX_STATEMENT_TOKENS = 2000
"""How far to look for the end of a call."""

_LITERAL = possessive(LITERAL)
_NAMESPACE = re.compile(r"\b(using )?namespace ((?::: )?\w+(?: :: \w+)*) (?:= ([\w: ]+?) ;)?")
_USING = re.compile(r"\busing (?!namespace)(?::: )?(\w+(?: :: \w+)+) ;")
_FACTORIES = ("make_shared", "make_unique", "make_intrusive")
_NOT_TYPES = word_set("return else new delete throw case goto co_return sizeof typename")


class Mention(NamedTuple):
    name: str
    line: int
    path: tuple[str, ...]
    """What qualifies it: ("at", "cuda") in at::cuda::name. A leading `::` gives ""."""
    receiver: str | None
    """What comes before `.` or `->`: a variable or a function called, "" for more, else None."""
    position: int
    """Among the file's words."""


@dataclass
class UserFile:
    path: Path
    data: bytes

    def __post_init__(self) -> None:
        text = decode(self.data)
        self.lines = text.split("\n")
        try:
            self.source = preprocess(text, every_branch=True)
        except RecursionError:
            raise Error(f"{self.path} nests its conditions too deeply to be read") from None
        code = _LITERAL.sub(lambda match: '""' + "\n" * match[0].count("\n"), self.source.code)
        pieces = [(1, code)]
        # A macro's body is code too. `#ifdef NAME` is not a use: it copes with either answer.
        for directive in self.source.directives:
            if directive.name in ("define", "if", "elif"):
                text = re.sub(r"\bdefined\s*\(?\s*\w+", "", _LITERAL.sub('""', directive.text))
                pieces.append((directive.line, text))
        self.words: list[str] = []
        self._line_numbers: list[int] = []
        for first, piece in pieces:
            for number, line in enumerate(f"{piece} ;".split("\n"), first):
                found = tokens(line)
                self.words += found
                self._line_numbers += [number] * len(found)
        self.vocabulary = frozenset(self.words)
        self.types_of = cache(self._find_types)

    @cached_property
    def declarations(self) -> tuple[Declaration, ...]:
        return parse(str(self.path), self.data).declarations

    @cached_property
    def namespaces(self) -> tuple[set[str], set[str], dict[str, str]]:
        """Those that it opens, those in `using namespace`, and what its short names stand for."""
        code, used, aliases = " ".join(self.words), set(), {}
        for using, name, target in _NAMESPACE.findall(code):
            if using:
                used.add(name.replace(" ", "").removeprefix("::"))
            elif target:
                aliases[name] = target.replace(" ", "").removeprefix("::")
        for name in _USING.findall(code):
            aliases[name.rpartition(" ")[2]] = name.replace(" ", "")
        opened = {found.scope for found in self.declarations if not found.owner}
        return opened, used, aliases

    def mentions(self, names: frozenset[str]) -> Iterator[Mention]:
        words = self.words
        for index, word in enumerate(words):
            if word not in names:
                continue
            start, path = index, list[str]()
            while words[start - 1] == "::" and len(path) < 20:
                start = self._before_arguments(start - 2)
                if not words[start].isidentifier() or words[start] in _NOT_TYPES:
                    path.append("")
                    start += 1
                    break
                path.append(words[start])
            start -= words[start - 1] == "template"
            receiver = None
            if words[start - 1] in (".", "->") and not (words[start - 1] == "->" and path):
                source = self._before_arguments(self._before_arguments(start - 2, "()"))
                receiver = words[source] if words[source].isidentifier() else ""
            yield Mention(word, self._line_numbers[index], tuple(path[::-1]), receiver, index)

    def _before_arguments(self, index: int, brackets: str = "<>") -> int:
        """From the closing bracket of `Name<...>` or `name(...)` to the name."""
        depth = 0
        for at in range(index, max(index - 100, 0), -1):
            depth += (self.words[at] == brackets[1]) - (self.words[at] == brackets[0])
            if not depth:
                return at - (at != index)
        return index

    def following(self, mention: Mention) -> list[str]:
        """What comes after a name and its template arguments."""
        rest = self.words[mention.position + 1 : mention.position + MAX_STATEMENT_TOKENS]
        return rest[closing(rest, 0) + 1 :] if rest[:1] == ["<"] else rest

    def argument_count(self, mention: Mention) -> int | None:
        """None if it is not called here, or the count cannot be told."""
        rest = self.following(mention)
        return _count(rest) if rest[:1] == ["("] else None

    def constructor_argument_count(self, mention: Mention) -> int | None:
        """None if this mention of a class constructs nothing."""
        rest = self.following(mention)
        before = self.words[max(mention.position - 2 * len(mention.path) - 2, 0) : mention.position]
        if rest[:1] == [">"] and set(_FACTORIES).intersection(before):
            rest = rest[1:]
        elif rest[:1] and rest[0].isidentifier():
            rest = ["(", ")"] if rest[1:2] == [";"] else rest[1:]
        preceding = self.words[mention.position - 2 * len(mention.path) - 1]
        is_base = preceding in ("public", "struct", "class")
        return _count(rest) if rest[:1] in (["("], ["{"]) and not is_base else None

    def _find_types(self, variable: str) -> set[str]:
        """The words of each type that a variable of this name is declared with. `auto` is one."""
        found = set()
        for index in self._places.get(variable, ()):
            before = self.words[max(index - 30, 0) : index]
            while before and before[-1] in ("&", "*", "const"):
                before.pop()
            if not before or self.words[index + 1] not in (";", ",", ")", "=", "(", "{", ":", "["):
                continue
            if before[-1] == ">":
                found.update(
                    self.words[self._before_arguments(max(index - 30, 0) + len(before) - 1) : index]
                )
            elif before[-1].isidentifier() and before[-1] not in _NOT_TYPES:
                found.add(before[-1])
        return {word for word in found if word.isidentifier() and word != "const"}

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for index, word in enumerate(self.words):
            places.setdefault(word, []).append(index)
        return places


def _count(call: list[str]) -> int | None:
    inside = call[1 : closing(call, 0)]
    if len(inside) + 1 >= len(call) or "..." in inside or "__VA_ARGS__" in inside:
        return None
    return sum(1 for _ in split_commas(inside))
