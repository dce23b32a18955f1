"""Reads which GPU architectures a binary has code for, without a toolkit."""

import ctypes
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from opforge.binaries.elf import Elf
from opforge.errors import Unavailable
from opforge.platforms import Platform

MAX_IMAGES = 500_000
"""The largest vendor libraries hold some thousands."""

_FATBIN_MAGIC = 0xBA55ED50
_FATBIN_PREFIXES = {1: "compute", 2: "sm"}
_FATBIN_SUFFIXES = {0x100000: "a", 0x200000: "f"}

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_BUNDLE_START = re.compile(_BUNDLE + rb"|CCOB(?=[\1-\3]\0[\0\1]\0)")
_BUNDLE_TARGET = re.compile(rb"-(gfx\w+(?:-\w+)*)")
_COMPRESSED_HEADERS = {1: "<6xH12x", 2: "<6xHI12x", 3: "<6xHQ16x"}
"""By version: the method, then the whole size, which version 1 lacks."""
_INDEX_BYTES = 1 << 16
"""A bundle starts with its index, so no more than this is ever decompressed."""
_NOT_PADDING = re.compile(rb"[^\0]")


def gpu_architectures(path: Path) -> tuple[str, ...]:
    """Such as ("compute_90", "sm_80", "sm_90a") or ("gfx942",); empty if there is no GPU code.

    `sm_` is machine code and `compute_` is PTX. Raises Error if the file is damaged.
    """
    elf = Elf(path)
    found: set[str] = set()
    for name, read in ((".nv_fatbin", _fatbin_images), (".hip_fatbin", _bundle_images)):
        if section := elf.section(name):
            with elf.reading("GPU code"):
                for count, image in enumerate(read(section)):
                    if count > MAX_IMAGES:
                        raise ValueError
                    found.add(image)
    return tuple(sorted(found - {""}, key=_natural_order))


def serves(arch: str, device: str, platform: Platform) -> bool:
    """Whether one image runs on a device. `runs_on` takes PTX for granted, which sm_ lacks."""
    fits = platform.has_machine_code if arch.startswith("sm_") else platform.runs_on
    return fits([platform.parse_arch(arch) or arch], device)


def _natural_order(arch: str) -> tuple[str, int, str]:
    family, number, rest = re.split(r"(\d+|$)", arch, maxsplit=1)
    return (family, 0, arch) if family == "gfx" else (family, int(number), rest)


def _fatbin_images(section: memoryview) -> Iterator[str]:
    """One name for each image, empty if no GPU runs it. Only the payloads are ever compressed."""
    offset = 0
    while start := _NOT_PADDING.search(section, offset):
        magic, header_size, size = struct.unpack_from("<I2xHQ", section, start.start())
        offset = start.start() + header_size
        end = offset + size
        if magic != _FATBIN_MAGIC or header_size < 16 or end > len(section):
            raise ValueError
        yield ""
        while offset < end:
            kind, header_size, size, arch, flags = struct.unpack_from(
                "<H2xIQ12xI8xQ", section, offset
            )
            if header_size < 48:
                raise ValueError
            suffix = "".join(letter for bit, letter in _FATBIN_SUFFIXES.items() if flags & bit)
            yield f"{_FATBIN_PREFIXES[kind]}_{arch}{suffix}" if kind in _FATBIN_PREFIXES else ""
            offset += header_size + size


def _bundle_images(section: memoryview) -> Iterator[str]:
    offset = 0
    while start := _BUNDLE_START.search(section, offset):
        bundle, size = section[start.start() :], 0
        if start[0] != _BUNDLE:
            header = struct.Struct(_COMPRESSED_HEADERS[bundle[4]])
            method, *sizes = header.unpack_from(bundle)
            size = sizes[0] if sizes else 0
            packed = bytes(bundle[header.size : size or None][: 4 * _INDEX_BYTES])
            bundle = memoryview(_unzstd(packed) if method else _inflate(packed))
        if bundle[: len(_BUNDLE)] != _BUNDLE:
            raise ValueError
        (count,) = struct.unpack_from("<Q", bundle, len(_BUNDLE))
        position = len(_BUNDLE) + 8
        yield ""
        for _ in range(count):
            (length,) = struct.unpack_from("<16xQ", bundle, position)
            position += 24 + length
            if length > 1024 or position > len(bundle):
                raise ValueError
            target = _BUNDLE_TARGET.search(bundle[position - length : position])
            yield target[1].decode() if target else ""
        offset = start.start() + max(size, position if start[0] == _BUNDLE else 4)


def _inflate(packed: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, _INDEX_BYTES)
    except zlib.error:
        raise ValueError from None


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("used", ctypes.c_size_t))


def _unzstd(packed: bytes) -> bytes:
    """With the system's libzstd, which the package managers of Linux themselves need."""
    try:
        zstd = ctypes.CDLL("libzstd.so.1")
    except OSError:
        raise Unavailable("the GPU code is compressed, and libzstd.so.1 is not installed") from None
    zstd.ZSTD_createDStream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(zstd.ZSTD_createDStream())
    plain = ctypes.create_string_buffer(_INDEX_BYTES)
    source = _Buffer(ctypes.cast(ctypes.c_char_p(packed), ctypes.c_void_p), len(packed))
    target = _Buffer(ctypes.addressof(plain), len(plain))
    # One call fills the buffer or uses up the input. On an error it leaves the buffer empty.
    zstd.ZSTD_decompressStream(stream, ctypes.byref(target), ctypes.byref(source))
    zstd.ZSTD_freeDStream(stream)
    return plain.raw[: target.used]
