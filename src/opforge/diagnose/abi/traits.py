"""Finds what decides a declaration's layout or symbol, though code that uses it never says it.

A trait completes "it is now ...". When one comes or goes, users must be rebuilt.
"""

import bisect
import itertools
import re
from collections.abc import Iterator

from opforge.diagnose.abi.source import Source, closing, split_commas, tokens, word_set

C_LINKAGE = 'extern "C"'

_ATTRIBUTES = word_set(
    "aligned packed vector_size mode no_unique_address ms_struct abi_tag ms_abi sysv_abi regparm"
)
_ALIGNERS = re.compile(r"alignas|_Alignas|__align__|[A-Z0-9_]*ALIGN(?:AS|ED)?")
_THREAD_LOCAL = word_set("thread_local _Thread_local __thread")
_ANY = re.compile(r"(?i:align|packed)|__attribute|\[\[|asm|[tT]hread")
_PACK = re.compile(r"\s*pack\s*\(([^)]*)\)")
_PACK_OPERATOR = re.compile(r'_Pragma\s*\(\s*"(\s*pack\s*\([^)"]{0,200}\))')


def written_traits(statement: str) -> frozenset[str]:
    """From the attributes and specifiers of one statement, given without its body."""
    return frozenset(_written(tokens(statement))) if _ANY.search(statement) else frozenset()


def _written(words: list[str]) -> Iterator[str]:
    index = 0
    while index < len(words) and words[index] != "=":
        word, end = words[index], index
        if word in ("(", "["):
            end = closing(words, index)
        elif words[index + 1 : index + 2] == ["("]:
            end = closing(words, index + 1)
        arguments = "".join(words[index + 1 : end + 1])
        if word == "__attribute__":
            yield from _attributes(words[index + 3 : end - 1])
        elif words[index : index + 2] == ["[", "["]:
            yield from _attributes(words[index + 2 : end - 1])
        elif arguments and _ALIGNERS.fullmatch(word):
            yield f"aligned{arguments}"
        elif arguments and word.strip("_") == "asm":
            yield f"named asm{arguments}"
        elif word in _THREAD_LOCAL:
            yield "thread_local"
        elif word.endswith("PACKED"):
            yield "packed"
        index = end + 1


def _attributes(words: list[str]) -> Iterator[str]:
    for attribute in filter(None, split_commas(words, angles=False)):
        name, *rest = attribute[2:] if attribute[1:2] == ["::"] and attribute[2:] else attribute
        text = name.strip("_") + "".join(rest)
        if name.strip("_") in _ATTRIBUTES:
            yield text if text.startswith(("aligned", "packed")) else f"marked {text}"
        elif text in ('visibility("hidden")', 'visibility("internal")'):
            yield "hidden"


def within(head: list[str], outer: frozenset[str]) -> frozenset[str]:
    """The traits inside the namespace or `extern` block that these words open."""
    if head[0] == "extern":
        return outer | {C_LINKAGE} if head[1] == '"C"' else outer - {C_LINKAGE}
    words = [word for word in head if word != "namespace"]
    inline = (name for word, name in itertools.pairwise(words) if word == "inline")
    unnamed = () if words else ("in an unnamed namespace",)
    return outer.union(unnamed, (f"in the inline namespace {name}" for name in inline))


class Packing:
    """Follows `#pragma pack` through one file."""

    def __init__(self, source: Source) -> None:
        pragmas = [(each.line, each.text) for each in source.directives if each.name == "pragma"]
        line, position = 1, 0
        for match in _PACK_OPERATOR.finditer(source.code):
            line += source.code.count("\n", position, match.start())
            position = match.start()
            pragmas.append((line, match[1]))
        self._lines, self._limits = [0], [""]
        stack: list[str] = []
        for line, text in sorted(pragmas, key=lambda pragma: pragma[0]):
            if pack := _PACK.match(text):
                action, *rest = (word.strip() for word in pack[1].split(","))
                limit = action
                if action == "push":
                    stack.append(self._limits[-1])
                    limit = rest[-1] if rest else stack[-1]
                elif action == "pop":
                    limit = stack.pop() if stack else ""
                self._lines.append(line)
                self._limits.append(limit)

    @property
    def is_used(self) -> bool:
        return any(self._limits)

    def at(self, line: int) -> frozenset[str]:
        limit = self._limits[bisect.bisect_right(self._lines, line) - 1]
        return frozenset([f"under #pragma pack({limit})"] if limit else ())
