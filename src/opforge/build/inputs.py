"""The files that a build read, and whether they are still the same."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

Stamp = tuple[list[int], str] | None
"""A file's metadata and digest, or None for a file whose absence mattered."""

_HASH_LIMIT_BYTES = 32 << 20
"""Larger inputs, such as vendor libraries, are known by their metadata alone."""


def digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: str) -> Stamp:
    metadata = _metadata(path)
    if metadata is None:
        return None
    return metadata, digest(path) if metadata[0] <= _HASH_LIMIT_BYTES else str(metadata)


def unchanged(path: str, before: Stamp) -> bool:
    metadata = _metadata(path)
    if metadata is None or before is None:
        return metadata is None and before is None
    if metadata == before[0]:
        return True
    now = stamp(path)
    return now is not None and now[1] == before[1]


def changed_between(stamps: Iterable[Stamp], start_ns: int, end_ns: int) -> bool:
    return any(start_ns <= each[0][2] <= end_ns for each in stamps if each is not None)


def _metadata(path: str) -> list[int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    # The change time moves even when a tool puts the modification time back.
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def read_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule in a compiler's make-style dependency file."""
    rule = text.replace("\\\n", " ").partition("\n")[0].partition(":")[2]
    words = re.findall(r"(?:\\ |[^ \t])+", rule)
    return [re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$") for word in words]


def real_inputs(prerequisites: Iterable[str], links: Mapping[str, Path]) -> set[str]:
    """Real paths for what the compiler read, and for the files that could later shadow them."""
    paths = set()
    for prerequisite in prerequisites:
        link, _, rest = prerequisite.removeprefix("./").partition("/")
        if link == "":
            paths.add(prerequisite)
        elif link in links:
            paths.update(f"{folder}/{rest}" for folder in links.values())
    return paths
