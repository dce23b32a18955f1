"""Reads what the dynamic loader reads in an ELF file, and trusts none of it.

pyelftools reads the headers. The tables are unpacked here, in bulk and within checked bounds:
a framework has a hundred thousand symbols, and a damaged file may claim any number.
"""

import contextlib
import functools
import mmap
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from opforge.errors import Error

MAX_HEADERS = 4096
"""Of segments or of sections. A linked file has a few dozen of each."""
MAX_TABLE_ENTRIES = 4_000_000
"""Of symbols, relocations or hash buckets."""

_MAX_SEARCH_TEXT = 1 << 16
"""Bounds the search for libraries: some hundreds of names, in some hundreds of folders."""
_MAX_LINKS = 0x8000
_HIDDEN_VERSION = 0x8000
_LOCAL, _WEAK, _UNIQUE = 0, 2, 10
_WEAK_VERSION = 2
_NO_DEFAULT_LIBRARIES = 0x800
_NO_DLOPEN, _PIE = 0x40, 0x8000000
_EXECUTE = 1
_LINUX = ("ELFOSABI_SYSV", "ELFOSABI_LINUX")
_STATIC_TLS_RELOCATIONS = {"EM_X86_64": 18, "EM_AARCH64": 1030}
"""R_X86_64_TPOFF64 and R_AARCH64_TLS_TPREL."""
_PROCESSORS = {"EM_X86_64": "x86-64", "EM_386": "x86", "EM_RISCV": "RISC-V"}
_OTHER_FORMATS = {
    b"PK\3\4": "a wheel or zip archive; unpack it, and name a library in it",
    b"!<arch>": "a static archive; link it into a shared library",
    b"MZ": "a Windows binary",
    b"\xcf\xfa\xed\xfe": "a macOS binary",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


class Tag(IntEnum):
    NEEDED = 1
    PLTRELSZ = 2
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    RELA = 7
    RELASZ = 8
    STRSZ = 10
    SONAME = 14
    RPATH = 15
    REL = 17
    RELSZ = 18
    PLTREL = 20
    JMPREL = 23
    RUNPATH = 29
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    FLAGS_1 = 0x6FFFFFFB
    VERDEF = 0x6FFFFFFC
    VERNEED = 0x6FFFFFFE


class Symbol(NamedTuple):
    name: str
    version: str = ""


class Block(NamedTuple):
    size: int = 0
    alignment: int = 0


@dataclass(frozen=True)
class Symbols:
    imported: tuple[Symbol, ...]
    """What the loader must find: undefined, not weak, and named by a relocation."""
    exported: frozenset[str]
    """The names that satisfy a reference which asks for no version."""
    versioned: frozenset[Symbol]
    """Every definition. One without a version satisfies a reference to any."""

    def defines(self, symbol: Symbol) -> bool:
        if not symbol.version:
            return symbol.name in self.exported
        return symbol in self.versioned or Symbol(symbol.name) in self.versioned


class Elf:
    """One file. Every method raises Error, and nothing else, if what it reads is damaged."""

    def __init__(self, path: Path) -> None:
        from elftools.elf.elffile import ELFFile

        self.path = path
        self._data = _map(path)
        with self.reading("header"):
            self._file = file = ELFFile(self._data)  # type: ignore[arg-type, unused-ignore]
            self._order = "<" if file.little_endian else ">"
            self._wide = file.elfclass == 64
            self.is_for_linux = file["e_ident"]["EI_OSABI"] in _LINUX
            self.kind = str(file["e_type"])
            self.processor = _processor(str(file["e_machine"]), file.elfclass, file.little_endian)
            self._segments = self._headers(
                file.structs.Elf_Phdr, file["e_phoff"], file["e_phentsize"], file["e_phnum"]
            )
        self._loads = [segment for segment in self._segments if segment.p_type == "PT_LOAD"]
        if any(load.p_offset + load.p_filesz > len(self._data) for load in self._loads):
            raise self._damaged(f"it is cut short, at {len(self._data)} bytes")

    def section(self, name: str) -> memoryview | None:
        file = self._file
        with self.reading("section table"):
            sections = self._headers(
                file.structs.Elf_Shdr, file["e_shoff"], file["e_shentsize"], file["e_shnum"]
            )
            wanted = name.encode() + b"\0"
            for section in sections:
                start = sections[file["e_shstrndx"]].sh_offset + section.sh_name
                its_name = self._data[start : start + len(wanted)]
                if its_name == wanted and section.sh_type != "SHT_NOBITS":
                    return self._view(section.sh_offset, section.sh_size)
        return None

    @functools.cached_property
    def interpreter(self) -> str | None:
        """The loader that a program asks for."""
        if (segment := self._segment("PT_INTERP")) is None:
            return None
        with self.reading("interpreter"):
            text = self._view(segment.p_offset, min(segment.p_filesz, 4096))
        return _decode(bytes(text).partition(b"\0")[0])

    @property
    def is_dynamic(self) -> bool:
        return bool(self._dynamic)

    @functools.cached_property
    def needed(self) -> tuple[str, ...]:
        return self._texts(Tag.NEEDED)

    @functools.cached_property
    def soname(self) -> str | None:
        return next(iter(self._texts(Tag.SONAME)), None)

    @functools.cached_property
    def runpath(self) -> str | None:
        return next(iter(self._texts(Tag.RUNPATH)), None)

    @functools.cached_property
    def rpath(self) -> str | None:
        """None when there is a RUNPATH, which overrides it."""
        return next(iter(self._texts(Tag.RPATH)), None) if self.runpath is None else None

    @property
    def uses_default_folders(self) -> bool:
        return not self._tags.get(Tag.FLAGS_1, 0) & _NO_DEFAULT_LIBRARIES

    @property
    def forbids_dlopen(self) -> bool:
        return bool(self._tags.get(Tag.FLAGS_1, 0) & _NO_DLOPEN)

    @property
    def is_executable(self) -> bool:
        return self.kind == "ET_EXEC" or bool(self._tags.get(Tag.FLAGS_1, 0) & _PIE)

    @property
    def needs_executable_stack(self) -> bool:
        """On x86, a file that does not say is taken to need one."""
        stack = self._segment("PT_GNU_STACK")
        return bool(stack.p_flags & _EXECUTE) if stack else self.processor.startswith("x86")

    def fits_pages(self, page_bytes: int) -> bool:
        return not any((load.p_vaddr - load.p_offset) % page_bytes for load in self._loads)

    @functools.cached_property
    def static_tls(self) -> Block:
        """Its thread-local variables, if it reaches any of them by the initial-exec model."""
        segment = self._segment("PT_TLS")
        wanted = _STATIC_TLS_RELOCATIONS.get(self._file["e_machine"])
        if segment is None or not self._wide:
            return Block()
        with self.reading("relocations"):
            for index in {index for index, kind in self._relocations() if kind == wanted}:
                (section,) = self._unpack("6xH", self.offset(self._tags[Tag.SYMTAB]) + 24 * index)
                if section or not index:
                    return Block(segment.p_memsz, segment.p_align)
        return Block()

    @functools.cached_property
    def versions_defined(self) -> dict[int, str]:
        """By the index that symbols use. Index 1 is the file's own name."""
        found = {}
        with self.reading("version definitions"):
            if start := self._tags.get(Tag.VERDEF):
                for offset, (index, name) in self._chain("4xH6xII", self.offset(start)):
                    found[index] = self._string(self._unpack("I", offset + name)[0])
        return found

    @functools.cached_property
    def versions_needed(self) -> dict[int, tuple[str, str, bool]]:
        """By the index that symbols use: the library, the version, and whether it is optional."""
        found: dict[int, tuple[str, str, bool]] = {}
        with self.reading("version needs"):
            start = self._tags.get(Tag.VERNEED)
            for offset, (file, first) in self._chain("4xIII", self.offset(start)) if start else ():
                for _, (flags, index, name) in self._chain("4xHHII", offset + first):
                    if index in found:
                        raise ValueError
                    optional = bool(flags & _WEAK_VERSION)
                    found[index] = (self._string(file), self._string(name), optional)
        return found

    @functools.cached_property
    def symbols(self) -> Symbols:
        imported, exported, versioned = [], set(), set()
        defined, needed = self.versions_defined, self.versions_needed
        with self.reading("symbol table"):
            relocated = {index for index, _ in self._relocations()}
            count = max(self._hashed_count(), max(relocated, default=0) + 1)
            table = self._table("IBxH16x" if self._wide else "I8xBxH", Tag.SYMTAB, count)
            versions = self._table("H", Tag.VERSYM, count) if Tag.VERSYM in self._tags else None
            for index, (name, info, section) in enumerate(table):
                version = next(versions)[0] if versions else 1
                number, binding = version & ~_HIDDEN_VERSION, info >> 4
                if binding == _LOCAL:
                    continue
                if section:
                    text = self._string(name)
                    versioned.add(Symbol(text, defined.get(number, "") if number > 1 else ""))
                    # The loader takes the oldest version for a plain reference, even if hidden.
                    if number <= 2 or not version & _HIDDEN_VERSION:
                        exported.add(text)
                elif binding != _WEAK and index in relocated:
                    wanted = needed[number][1] if number in needed else ""
                    imported.append(Symbol(self._string(name), wanted))
        return Symbols(tuple(imported), frozenset(exported), frozenset(versioned))

    def version_need_offsets(self) -> list[int]:
        """Where in the file each library's record of needed versions is."""
        with self.reading("version needs"):
            start = self._tags.get(Tag.VERNEED)
            return [at for at, _ in self._chain("12xI", self.offset(start))] if start else []

    def unique_symbol_offsets(self) -> list[int]:
        """Where each symbol is that the loader makes one of for the whole process."""
        layout, size = ("4xB19x", 24) if self._wide else ("12xB3x", 16)
        with self.reading("symbol table"):
            start = self.offset(self._tags[Tag.SYMTAB])
            rows = enumerate(self._rows(layout, start, self._hashed_count()))
            return [start + size * index for index, (info,) in rows if info >> 4 == _UNIQUE]

    @contextlib.contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Turns the ways in which parsing bad bytes fails into one refusal."""
        from elftools.common.exceptions import ELFError
        from elftools.construct import ConstructError

        try:
            yield
        except (ELFError, ConstructError, struct.error, ValueError, LookupError, OverflowError):
            raise self._damaged(f"its {part} cannot be read") from None

    def _damaged(self, reason: str) -> Error:
        return Error(f"{self.path} is damaged: {reason}", fix="copy, download or build it again")

    def _headers(self, layout: Any, offset: int, size: int, count: int) -> list[Any]:
        if count > MAX_HEADERS:
            raise ValueError
        return [layout.parse(bytes(self._view(offset + i * size, size))) for i in range(count)]

    def _segment(self, kind: str) -> Any:
        return next((segment for segment in self._segments if segment.p_type == kind), None)

    def _view(self, offset: int, size: int) -> memoryview:
        if offset + size > len(self._data):
            raise ValueError
        return memoryview(self._data)[offset : offset + size]

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, self._data, offset)

    def _rows(self, layout: str, offset: int, count: int) -> Iterator[tuple[int, ...]]:
        if count > MAX_TABLE_ENTRIES:
            raise ValueError
        row = struct.Struct(self._order + layout)
        return row.iter_unpack(self._view(offset, count * row.size))

    def _table(self, layout: str, tag: Tag, count: int) -> Iterator[tuple[int, ...]]:
        return self._rows(layout, self.offset(self._tags[tag]), count)

    def _chain(self, layout: str, offset: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Records whose last field is the distance to the next."""
        for _ in range(_MAX_LINKS):
            *fields, step = self._unpack(layout, offset)
            yield offset, tuple(fields)
            if not step:
                return
            offset += step
        raise ValueError

    def offset(self, address: int) -> int:
        """Where in the file an address is."""
        for load in self._loads:
            if load.p_vaddr <= address < load.p_vaddr + load.p_filesz:
                return int(address - load.p_vaddr + load.p_offset)
        raise ValueError

    @functools.cached_property
    def _dynamic(self) -> list[tuple[int, ...]]:
        entries: list[tuple[int, ...]] = []
        segment = self._segment("PT_DYNAMIC")
        if segment is None or not segment.p_filesz:
            return entries
        layout, size = ("QQ", 16) if self._wide else ("II", 8)
        with self.reading("dynamic section"):
            count = min(segment.p_filesz // size, MAX_HEADERS)
            for entry in self._rows(layout, self.offset(segment.p_vaddr), count):
                if not entry[0]:
                    return entries
                entries.append(entry)
            raise ValueError

    @functools.cached_property
    def _tags(self) -> dict[int, int]:
        return {tag: value for tag, value in self._dynamic}  # noqa: C416

    def _texts(self, wanted: Tag) -> tuple[str, ...]:
        with self.reading("dynamic section"):
            texts = tuple(self._string(value) for tag, value in self._dynamic if tag == wanted)
            if sum(len(text) + 64 * text.count(":") + 64 for text in texts) > _MAX_SEARCH_TEXT:
                raise ValueError
            return texts

    @functools.cached_property
    def _strings(self) -> tuple[int, int]:
        start, size = self.offset(self._tags[Tag.STRTAB]), self._tags[Tag.STRSZ]
        # Names share their tails, but not so much that a small file can hold gigabytes of them.
        self._string_budget = 8 * len(self._view(start, size)) + (1 << 20)
        return start, start + size

    def _string(self, index: int) -> str:
        start, limit = self._strings
        end = self._data.find(b"\0", start + index, limit)
        self._string_budget -= end - start - index
        if end < 0 or self._string_budget < 0:
            raise ValueError
        return _decode(self._data[start + index : end])

    def _hashed_count(self) -> int:
        """How many symbols there are, which only the hash table tells the loader."""
        if Tag.GNU_HASH not in self._tags:
            return self._unpack("II", self.offset(self._tags[Tag.HASH]))[1]
        offset = self.offset(self._tags[Tag.GNU_HASH])
        buckets, first, filter_words = self._unpack("III", offset)
        offset += 16 + filter_words * (8 if self._wide else 4)
        last = max(self._rows("I", offset, buckets), default=(0,))[0]
        if last < first:
            return first
        offset += 4 * (buckets + last - first)
        for step in range(_MAX_LINKS):
            if self._unpack("I", offset + 4 * step)[0] & 1:
                return last + step + 1
        raise ValueError

    def _relocations(self) -> list[tuple[int, int]]:
        """The distinct pairs of a symbol's index and a relocation's type."""
        word, size, shift = ("Q", 8, 32) if self._wide else ("I", 4, 8)
        found: set[int] = set()
        for tag, size_tag, has_addend in (
            (Tag.RELA, Tag.RELASZ, True),
            (Tag.REL, Tag.RELSZ, False),
            (Tag.JMPREL, Tag.PLTRELSZ, self._tags.get(Tag.PLTREL) == Tag.RELA),
        ):
            if count := self._tags.get(size_tag, 0) // (size * (2 + has_addend)):
                rows = self._table(f"{size}x{word}{size * has_addend}x", tag, count)
                found.update(info for (info,) in rows)
        return [divmod(info, 1 << shift) for info in found]


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def _processor(machine: str, bits: int, little_endian: bool) -> str:
    name = _PROCESSORS.get(machine, machine.removeprefix("EM_").lower())
    return f"{name} ({bits}-bit{'' if little_endian else ', big-endian'})"


def _map(path: Path) -> mmap.mmap:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"{path} is not a file", needs="a shared library or a program")
        with path.open("rb") as file:
            start = file.read(32)
            if start.startswith(b"\x7fELF"):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    known = (name for magic, name in _OTHER_FORMATS.items() if start.startswith(magic))
    raise Error(
        f"{path} is not an ELF file",
        needs="a Linux shared library or program",
        found=next(known, f"a file that starts with {start[:16]!r}" if start else "an empty file"),
    )
