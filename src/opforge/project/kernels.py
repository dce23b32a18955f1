"""Tells which files of an operator's folder are kernels."""

import os
import re
from pathlib import Path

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
    plain = {platform.name: folder / each for each in reversed(usual) if each.name in present}
    further: dict[str, Path] = {}
    for each in usual:
        pattern = re.compile(rf"{re.escape(each.stem)}(_\w+){re.escape(each.suffix)}", re.ASCII)
        for match in filter(None, map(pattern.fullmatch, present)):
            if _is_kernel(path := folder / match[0], plain.get(platform.name)):
                further.setdefault(platform.name + match[1].lower(), path)
    return dict(sorted(further.items())) | plain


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
