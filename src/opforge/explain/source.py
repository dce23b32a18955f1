"""Reads a log however it was saved, as blocks of plain UTF-8 lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import BinaryIO

from opforge.errors import Error

BLOCK_BYTES = 1 << 19

_DECOMPRESSORS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda stream: gzip.GzipFile(fileobj=stream),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
}
_NOT_LOGS = {
    b"PK\x03\x04": ("a zip archive", "unzip -p ARCHIVE | opforge explain -"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "zstd -dc FILE | opforge explain -"),
    b"\x7fELF": ("a binary", "opforge abi check FILE"),
    b"\x89PNG": ("an image", "save the build's output as text"),
    b"\xff\xd8\xff": ("an image", "save the build's output as text"),
}
_HOLE = re.compile(rb"\A\0{4,}")
"""A log that was emptied while it was being written starts with zeros."""
# Colours and cursor moves, then titles and hyperlinks, then character sets.
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[()][0-B])"
)


class Source:
    """The text of a log. `damage` says afterwards why it ended early, if it did."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.damage = ""

    def blocks(self) -> Iterator[bytes]:
        """Whole lines, without colours. A line longer than a block is cut into pieces."""
        rest = b""
        for data in self._utf8():
            data = rest + data
            # A final CR may be half of a CRLF.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - end > BLOCK_BYTES:
                end = len(data) - 2000
            if end:
                yield _plain(data[:end])
            rest = data[end:]
        if rest:
            yield _plain(rest)

    def _utf8(self) -> Iterator[bytes]:
        blocks = self._decompressed()
        first = next(filter(None, (_HOLE.sub(b"", data) for data in blocks)), b"")
        _refuse_other_files(first)
        texts = codecs.iterdecode(chain([first], blocks), json.detect_encoding(first), "replace")
        return map(str.encode, texts)

    def _decompressed(self) -> Iterator[bytes]:
        start = self._stream.read(8)
        stream: io.BufferedIOBase = io.BufferedReader(_Rewound(start, self._stream))
        opener = next(
            (use for magic, use in _DECOMPRESSORS.items() if start.startswith(magic)), None
        )
        if opener is None:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
            return
        stream = opener(stream)
        block, total = bytearray(), 0
        try:
            # Unlike read, read1 loses nothing when the file turns out to be cut off.
            while data := stream.read1(1 << 16):
                block += data
                total += len(data)
                if len(block) >= BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not total:
                raise Error(
                    "cannot decompress the log", found=str(error), fix="download or save it again"
                ) from None
            self.damage = f"the compressed log is damaged, and was read up to byte {total}"
        yield bytes(block)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, stream: BinaryIO) -> None:
        self._start = io.BytesIO(start)
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._start.read(len(buffer)) or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _refuse_other_files(start: bytes) -> None:
    for magic, (what, fix) in _NOT_LOGS.items():
        if start.startswith(magic):
            raise Error(f"this is {what}, not a log", fix=fix)


def _plain(data: bytes) -> bytes:
    if b"\0" in data:
        data = data.replace(b"\0", b"")
    if b"\x1b" in data:
        data = _ESCAPE.sub(b"", data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"
