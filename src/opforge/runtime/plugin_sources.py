"""Builds a plugin's source file, which does not say which contract it was written for.

The compiler can tell. The source is built against the shortest form of the contract that it
compiles with, so it cannot be given an argument that is newer than all those that it reads.
"""

import contextlib
import copy
import re
from pathlib import Path

from opforge.digests import file_digest, key_of
from opforge.errors import BuildError, Error
from opforge.folders import cache_root
from opforge.platforms import Platform
from opforge.project.model import OperatorFolder
from opforge.runtime import growth, libraries

_WANTS_MORE = re.compile(r"\bArgs\b|structured binding")
"""How a compiler's error mentions what a shorter header lacks."""


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path
) -> Path:
    possible = _counts(folder, source)

    def build(count: int) -> Path:
        return libraries.find_library(_shortened(folder, count), platform, arch, source)

    # The cache keeps no failures. An empty file says that a library is where a search ended, so
    # that the next process starts no compiler.
    about = key_of(source, platform.name, folder.contract.signature)
    notes = cache_root() / "plugin-sources" / about
    for count in possible[1:]:
        if noted := set(notes.glob(f"{count}-*")):
            with contextlib.suppress(Error):
                if _note(notes, count, library := build(count)) in noted:
                    return library

    for count in possible:
        try:
            library = build(count)
            break
        except BuildError as error:
            if count == possible[-1] or not _WANTS_MORE.search(str(error)):
                raise
    if count != possible[0]:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            notes.mkdir(parents=True, exist_ok=True)
            _note(notes, count, library).touch()
    return library


def why_unavailable(folder: OperatorFolder, platform: Platform, source: Path) -> str | None:
    """Without a compiler, the cache may hold it for any one form of the contract."""
    for count in _counts(folder, source):
        reason = libraries.why_unavailable(_shortened(folder, count), platform, source)
        if reason is None:
            break
    return reason


def _counts(folder: OperatorFolder, source: Path) -> range:
    first = growth.first_released(folder)
    possible = growth.counts(folder.contract, first)
    if first is None and b"OPFORGE_SIGNATURE" in source.read_bytes():
        return possible[-1:]  # It reads the values by position, so it compiles with any.
    return possible


def _shortened(folder: OperatorFolder, count: int) -> OperatorFolder:
    shorter = copy.copy(folder)
    vars(shorter)["contract"] = growth.earlier(folder.contract, count)
    return shorter


def _note(folder: Path, count: int, library: Path) -> Path:
    return folder / f"{count}-{file_digest(library)[:20]}"
