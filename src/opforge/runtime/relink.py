"""Copies a shared library so that it asks the loader for files, in place of names that are taken.

The copy lives in memory, so this needs no writable folder and no tool. Nothing in it moves: a
longer string table and the program headers are added at the end, in a segment of their own.
"""

import mmap
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from opforge.binaries.elf import Elf, Tag

_SEGMENT = struct.Struct("=IIQQQQQQ")
"""Elf64_Phdr: type, flags, offset, address, physical address, two sizes, alignment."""
_ENTRY = struct.Struct("=QQ")
_LOAD, _DYNAMIC, _PROGRAM_HEADERS = 1, 2, 6
_READABLE = 4
_HEADERS_AT, _HEADER_COUNT_AT = 0x20, 0x38
_WEAK = 2


def relinked(elf: Elf, routes: Mapping[str, Path]) -> Path:
    """A copy of a library of this process's kind, which needs `routes[name]` for each name.

    It keeps to itself: it has no soname that another library could ask for, and none of the unique
    symbols that the loader would share with a namesake.
    """
    file = open(os.memfd_create(elf.path.name[:50]), "wb", closefd=False)  # noqa: SIM115
    place = Path(f"/proc/self/fd/{file.fileno()}")  # Stays open, so the name is never used again.
    with file:
        file.write(_rewritten(elf, routes, place))
    return place


def _rewritten(elf: Elf, routes: Mapping[str, Path], place: Path) -> bytearray:
    data = bytearray(elf.path.read_bytes())
    (start,) = struct.unpack_from("=Q", data, _HEADERS_AT)
    (count,) = struct.unpack_from("=H", data, _HEADER_COUNT_AT)
    segments = list(_SEGMENT.iter_unpack(data[start : start + count * _SEGMENT.size]))
    segments = [each for each in segments if each[0] != _PROGRAM_HEADERS]
    _, _, dynamic, _, _, dynamic_size, _, _ = next(s for s in segments if s[0] == _DYNAMIC)
    places = range(dynamic, dynamic + dynamic_size, _ENTRY.size)
    entries = [(at, *_ENTRY.unpack_from(data, at)) for at in places]
    tags = {tag: value for _, tag, value in entries}
    strings = data[elf.offset(tags[Tag.STRTAB]) :][: tags[Tag.STRSZ]]

    def text(index: int) -> str:
        return os.fsdecode(bytes(strings[index : strings.index(0, index)]))

    def added(new: str | Path) -> int:
        index = len(strings)
        strings.extend(os.fsencode(new) + b"\0")
        return index

    origin = str(elf.path.parent)
    for at, tag, value in entries:
        if tag == Tag.NEEDED and text(value) in routes:
            value = added(routes[text(value)])
        elif tag == Tag.SONAME:
            value = added(place)
        elif tag in (Tag.RPATH, Tag.RUNPATH):
            value = added(text(value).replace("${ORIGIN}", origin).replace("$ORIGIN", origin))
        _ENTRY.pack_into(data, at, tag, value)
    for at in elf.version_need_offsets():
        if (name := text(*struct.unpack_from("=I", data, at + 4))) in routes:
            struct.pack_into("=I", data, at + 4, added(routes[name]))
    for at in elf.unique_symbol_offsets():
        data[at + 4] = _WEAK << 4 | data[at + 4] & 0xF

    offset = _page_after(len(data))
    address = _page_after(max(each[3] + each[6] for each in segments if each[0] == _LOAD))
    headers_size = (len(segments) + 1) * _SEGMENT.size
    size = headers_size + len(strings)
    segments.append((_LOAD, _READABLE, offset, address, address, size, size, mmap.PAGESIZE))
    moved = {Tag.STRTAB.value: address + headers_size, Tag.STRSZ.value: len(strings)}
    for at, tag, _ in entries:
        if tag in moved:
            _ENTRY.pack_into(data, at, tag, moved[tag])
    struct.pack_into("=Q", data, _HEADERS_AT, offset)
    struct.pack_into("=H", data, _HEADER_COUNT_AT, len(segments))
    return data.ljust(offset, b"\0") + b"".join(_SEGMENT.pack(*s) for s in segments) + strings


def _page_after(position: int) -> int:
    return -(-position // mmap.PAGESIZE) * mmap.PAGESIZE
