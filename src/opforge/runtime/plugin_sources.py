"""Builds a plugin's source file, which does not say which contract it was written for.

The compiler can tell. The source is built against the shortest form of the contract that it
compiles with, so it cannot be given an argument that is newer than all those that it reads.
"""

import contextlib
import copy
import hashlib
import os
import re
from pathlib import Path

from opforge.build.project import OperatorFolder
from opforge.errors import BuildError, Error
from opforge.folders import cache_root
from opforge.platforms import Platform
from opforge.runtime import growth, libraries

_WANTS_MORE = re.compile(r"\bArgs\b|structured binding")
"""How a compiler's error mentions what a shorter header lacks."""


def find_library(
    folder: OperatorFolder, platform: Platform, arch: str | None, source: Path
) -> Path:
    first = growth.first_released(folder)
    possible = growth.counts(folder.contract, first)
    if first is None and b"OPFORGE_SIGNATURE" in source.read_bytes():
        possible = possible[-1:]  # It reads the values by position, so it compiles with any.

    def build(count: int) -> Path:
        shorter = copy.copy(folder)
        vars(shorter)["contract"] = growth.earlier(folder.contract, count)
        return libraries.find_library(shorter, platform, arch, source)

    # The cache keeps no failures. An empty file says that a library is where a search ended, so
    # that the next process starts no compiler.
    about = os.fsencode(f"{source}\0{platform.name}\0{folder.contract.signature}")
    notes = cache_root() / "plugin-sources" / hashlib.sha256(about).hexdigest()[:20]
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


def _note(folder: Path, count: int, library: Path) -> Path:
    return folder / f"{count}-{hashlib.sha256(library.read_bytes()).hexdigest()[:20]}"
