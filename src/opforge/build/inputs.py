"""The files that a build depended on, and whether they are still the same. Starts no process."""

import functools
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.digests import file_digest

SHARED_LIBRARY = re.compile(r".*\.so(\.\d+)*", re.DOTALL)
_LARGE_SHARED_BYTES = 32 << 20
"""Such as a vendor's. None of a shared library's code is copied into what links it."""
_LARGE_TOOL_BYTES = 1 << 20


class Stamp(NamedTuple):
    metadata: tuple[int, ...]
    """Size, modification time, change time and inode. While they stay, so do the contents."""
    contents: str
    """A digest. For a large file that needs none, what a copy into a container's image keeps."""


def stamp(path: str, of_toolchain: bool = False) -> Stamp | None:
    """None if there is no such file."""
    if (metadata := _metadata(path)) is None:
        return None
    size = metadata[0]
    shared = size > _LARGE_SHARED_BYTES and SHARED_LIBRARY.fullmatch(path)
    if shared or (of_toolchain and size > _LARGE_TOOL_BYTES) or not os.access(path, os.R_OK):
        return Stamp(metadata, _outline(metadata))
    return Stamp(metadata, _digest_once(path, metadata))


def unchanged(path: str, before: Stamp) -> bool:
    metadata = _metadata(path)
    if metadata == before.metadata:
        return True
    if metadata is None or metadata[0] != before.metadata[0]:
        return False
    return before.contents == _outline(metadata) or before.contents == _digest_once(path, metadata)


def _metadata(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    # The change time moves even when a tool puts the modification time back.
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _outline(metadata: tuple[int, ...]) -> str:
    return f"{metadata[0]} bytes at {metadata[1] // 10**9}"


@functools.lru_cache(4096)
def _digest_once(path: str, metadata: tuple[int, ...]) -> str:
    """Every file of an image has new metadata, and all kernels read the same system headers."""
    return file_digest(path)


def find_program(name: str) -> str | None:
    """The file that a path or a name on PATH runs, looking past ccache's links."""
    for folder in [""] if "/" in name else os.get_exec_path():
        path = shutil.which(os.path.join(folder, name))
        if path and ("/" in name or os.path.basename(os.path.realpath(path)) != "ccache"):
            return path
    return None


def is_toolchains(path: str, folders: Mapping[str, bool]) -> bool:
    """The innermost folder decides: a project may lie in /usr/lib, and a toolkit in a project."""
    around = [folder for folder in folders if path.startswith(folder)]
    return bool(around) and folders[max(around, key=len)]


@dataclass(frozen=True)
class Inputs:
    files: Mapping[str, Stamp]
    absent: Mapping[str, Sequence[str]]
    """For each folder, the names that the tools would take from it if it had them."""
    programs: Mapping[str, Stamp]
    """By path, or by name where PATH was searched."""
    folders: Mapping[str, bool]
    """Whether each is the toolchain's, or else the project's. They end in a slash."""
    generated: Mapping[str, str]
    """The key of each file that was read from those written for the build, such as op.h."""

    def __or__(self, other: "Inputs") -> "Inputs":
        """Those of a library, with those of an object in it."""
        absent = {
            folder: sorted({*self.absent.get(folder, ()), *other.absent.get(folder, ())})
            for folder in {*self.absent, *other.absent}
        }
        files, programs = {**self.files, **other.files}, {**self.programs, **other.programs}
        return Inputs(files, absent, programs, {**self.folders, **other.folders}, self.generated)

    def change(self, has_compiler: bool) -> str | None:
        """A file that makes the library stale, if there is one.

        Without the whole toolchain, as in a slim image, what went with it cannot count: its own
        files, and whatever is gone from outside the project. Nor can shared libraries, which the
        loader takes from the disk anyway.
        """
        for name, before in self.programs.items() if has_compiler else ():
            if (path := find_program(name)) is None:
                has_compiler = False
            elif not unchanged(path, before):
                return path
        for path, before in self.files.items():
            if (has_compiler or self._counts_alone(path)) and not unchanged(path, before):
                return path
        return next((p for p in self._appeared() if has_compiler or self._counts_alone(p)), None)

    def _counts_alone(self, path: str) -> bool:
        if is_toolchains(path, self.folders) or SHARED_LIBRARY.fullmatch(path):
            return False
        return path.startswith(tuple(self.folders)) or os.path.exists(path)

    def _appeared(self) -> Iterator[str]:
        for folder, names in self.absent.items():
            try:
                found = set(names).intersection(os.listdir(folder))
            except OSError:
                continue
            yield from filter(os.path.exists, (os.path.join(folder, name) for name in found))

    def changed_between(self, start_ns: int, end_ns: int) -> set[str]:
        return {path for path, each in self.files.items() if start_ns <= each.metadata[2] <= end_ns}

    @classmethod
    def parse(cls, document: Any) -> "Inputs":
        """From its fields, as they read back from JSON."""
        files, programs = (
            {path: Stamp(tuple(metadata), contents) for path, (metadata, contents) in table.items()}
            for table in (document["files"], document["programs"])
        )
        return cls(**document | {"files": files, "programs": programs})
