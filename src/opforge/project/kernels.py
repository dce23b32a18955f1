"""Tells which files of an operator's folder are kernels."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from opforge import platforms
from opforge.errors import Error
from opforge.platforms import Platform

CXX_SUFFIXES = (".cc", ".cpp", ".cxx")
_LOCAL_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\r\n\0]+)"', re.MULTILINE)


def find_kernels(folder: Path, platform: Platform) -> dict[str, Path]:
    """Each kernel's name and first file, in the order in which they are tried.

    cuda_NAME.cu and gpu_NAME.cu are `cuda_NAME`, and come before the plain `cuda`. A file of such a
    name is only a part if it defines no kernel, or if the plain kernel includes it.
    """
    present = [name for name in sorted(os.listdir(folder)) if os.path.isfile(folder / name)]
    usual = [Path(name) for source in platform.sources for name in _spellings(source)]
    plain = next((folder / each for each in usual if each.name in present), None)
    further: dict[str, Path] = {}
    for each in usual:
        pattern = re.compile(rf"{re.escape(each.stem)}(_\w+){re.escape(each.suffix)}", re.ASCII)
        for match in filter(None, map(pattern.fullmatch, present)):
            if _is_kernel(path := folder / match[0], plain):
                further.setdefault(platform.name + match[1].lower(), path)
    return dict(sorted(further.items())) | ({platform.name: plain} if plain else {})


def _spellings(name: str) -> list[str]:
    stem = name.removesuffix(".cc")
    return [name] if stem == name else [stem + suffix for suffix in CXX_SUFFIXES]


def _is_kernel(path: Path, plain: Path | None) -> bool:
    if plain and os.path.realpath(path) in _with_includes(plain):
        return False
    return any(b"opforge_kernel" in text.lower() for text in _with_includes(path).values())


def _with_includes(source: Path) -> dict[str, bytes]:
    """The text of a file, and of all that it includes by a path from itself."""
    texts: dict[str, bytes] = {}
    paths = [source]
    for path in paths:  # Grows as it is read.
        real = os.path.realpath(path)
        if real not in texts and os.path.isfile(real) and os.access(real, os.R_OK):
            texts[real] = path.read_bytes()
            paths += (path.parent / os.fsdecode(n) for n in _LOCAL_INCLUDE.findall(texts[real]))
    return texts


def anchored(base: Path, entry: str) -> str:
    """An entry of `sources`, which is a path or has * and **, as a pattern from the root."""
    entry = os.path.expanduser(entry)
    pattern = glob.escape(entry) if os.path.isfile(base / entry) else entry
    return os.path.join(glob.escape(str(base)), pattern)


def expand(patterns: Iterable[str]) -> list[Path]:
    files: list[Path] = []
    for pattern in patterns:
        if not (found := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))):
            raise Error(f"sources has {pattern}, which names no file")
        files += (path.parent.resolve() / path.name for path in map(Path, found))
    return list(dict.fromkeys(files))


def further_sources(folder: Path, platform: Platform, patterns: Sequence[str]) -> list[Path]:
    """The files that `sources` adds to a kernel, less any kernel's first file.

    Each platform takes the languages that it can compile, so one list may serve them all.
    """
    if not patterns:
        return []
    known = platforms.known().values()
    firsts = {path.resolve() for each in known for path in find_kernels(folder, each).values()}
    suffixes = {suffix for each in known for suffix in _suffixes(each)}
    files = expand(patterns)
    for path in files:
        if path.suffix not in suffixes:
            raise Error(
                f"{path} is in sources, and is no source file",
                needs=f"a name that ends in {', '.join(sorted(_suffixes(platform)))}",
                fix="take it out; headers are followed without being listed",
            )
    usable = (path for path in files if path.suffix in _suffixes(platform))
    return [path for path in usable if path.resolve() not in firsts]


def _suffixes(platform: Platform) -> set[str]:
    return {*CXX_SUFFIXES, *(Path(name).suffix for name in platform.sources)}
