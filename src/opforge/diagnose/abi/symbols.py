"""Looks for what an undefined symbol may have become."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opforge.binaries.demangle import demangle
from opforge.binaries.elf import Elf, Symbol
from opforge.binaries.loader import Host
from opforge.diagnose.abi.compare import overlap
from opforge.errors import Error

MAX_CANDIDATES = 2000

_STRING = re.compile(r"std::basic_string<char, ?std::char_traits<char>, ?std::allocator<char> ?>")
_NAME_END = re.compile(r"(\w+)(?:\[abi:\w+\])*(?:<[^()]*>)?(?:\(|$)")


class Neighbours:
    def __init__(self, loaded: Sequence[Elf], hosts: Sequence[Host]) -> None:
        self._loaded, self._hosts = loaded, hosts

    def nearest(self, symbol: str) -> tuple[str, Path] | None:
        """The loaded symbol of the same name whose scope and signature are most alike."""
        wanted = without_string_abi(demangle(symbol))
        if not (name := _NAME_END.search(wanted[:2000])):
            return None
        scope = wanted[: name.start()].rpartition(" ")[2]
        scored = []
        for other, holder in self._named(name[1], scope):
            text = without_string_abi(demangle(other))
            if (match := _NAME_END.search(text[:2000])) and match[1] == name[1]:
                same_scope = text[: match.start()].endswith(scope)
                likeness = overlap(re.findall(r"\w+|\S", wanted), re.findall(r"\w+|\S", text))
                if same_scope or likeness >= 0.8:
                    scored.append((text == wanted, same_scope, likeness, other, holder))
        return max(scored)[3:] if scored else None

    def unlinked_holder(self, symbol: Symbol) -> Path | None:
        """A framework's library that defines it, but is not among those loaded."""
        for elf in self._unloaded:
            with contextlib.suppress(Error):
                if elf.symbols.defines(symbol):
                    return elf.path
        return None

    def _named(self, name: str, scope: str) -> Iterator[tuple[str, Path]]:
        """Mangling keeps each identifier whole, behind its length, so no demangling is needed."""
        needles = (f"{len(name)}{name}", f"\n{name}\n")
        owner = scope.removesuffix("::").rpartition("::")[2].partition("<")[0]
        found: list[tuple[str, Path]] = []
        for elf, text in self._tables:
            for needle in needles:
                at = text.find(needle)
                while at >= 0 and len(found) < 20 * MAX_CANDIDATES:
                    start, end = text.rfind("\n", 0, at + 1) + 1, text.find("\n", at + 1)
                    found.append((text[start:end], elf.path))
                    at = text.find(needle, end)
        return iter(sorted(found, key=lambda pair: owner not in pair[0])[:MAX_CANDIDATES])

    @functools.cached_property
    def _tables(self) -> list[tuple[Elf, str]]:
        return [(elf, "\n".join(["", *sorted(elf.symbols.exported), ""])) for elf in self._loaded]

    @functools.cached_property
    def _unloaded(self) -> list[Elf]:
        loaded, found = {elf.path.name for elf in self._loaded}, []
        for name, paths in (item for host in self._hosts for item in host.libraries.items()):
            with contextlib.suppress(Error):
                found += [Elf(paths[0])] if name not in loaded else []
        return found


def string_abi(declaration: str) -> int:
    """The value of _GLIBCXX_USE_CXX11_ABI that gives this demangled symbol."""
    return int("cxx11" in declaration)


def without_string_abi(declaration: str) -> str:
    """The same text for a demangled symbol, whichever string ABI it was compiled with."""
    text = declaration.replace("__cxx11::", "").replace("[abi:cxx11]", "")
    return _STRING.sub("std::string", text).replace(" >", ">")
