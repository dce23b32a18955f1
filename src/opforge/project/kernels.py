"""Tells which files of an operator's folder are kernels, and which are Python implementations."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opforge import platforms
from opforge.errors import Error
from opforge.platforms import Platform

CXX_SUFFIXES = (".cc", ".cpp", ".cxx")

PYTHON_PACKAGE, PYTHON_FRAMEWORK = "torch", "PyTorch"
"""What an operator's Python implementations are written with."""
REFERENCE, TRITON = "reference.torch", "portable.triton"


def kernel_files(folder: Path, platform: Platform) -> dict[str, Path]:
    """The files that are named as kernels are, in the order in which those are tried.

    cuda_NAME.cu and gpu_NAME.cu are `cuda_NAME`, and come before the plain `cuda`.
    """
    present = [name for name in sorted(os.listdir(folder)) if os.path.isfile(folder / name)]
    usual = [Path(name) for source in platform.sources for name in _spellings(source)]
    plain = next((folder / each for each in usual if each.name in present), None)
    further: dict[str, Path] = {}
    for each in usual:
        pattern = re.compile(rf"{re.escape(each.stem)}(_\w+){re.escape(each.suffix)}", re.ASCII)
        for match in filter(None, map(pattern.fullmatch, present)):
            further.setdefault(platform.name + match[1].lower(), folder / match[0])
    return dict(sorted(further.items())) | ({platform.name: plain} if plain else {})


def python_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each with its id, in the order in which they are tried: vendor_NAME.py is `vendor.NAME`."""
    names = sorted(os.listdir(folder))
    for kind in ("vendor", "portable"):
        if kind == "portable" and "portable.py" in names:
            yield TRITON, folder / "portable.py"
        for name in names:
            if name.startswith(f"{kind}_") and name.endswith(".py"):
                yield name[:-3].replace("_", ".", 1).lower(), folder / name
    if "reference.py" in names:
        yield REFERENCE, folder / "reference.py"


def _spellings(name: str) -> list[str]:
    stem = name.removesuffix(".cc")
    return [name] if stem == name else [stem + suffix for suffix in CXX_SUFFIXES]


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


def further_sources(platform: Platform, patterns: Sequence[str]) -> list[Path]:
    """The files that `sources` names for a kernel.

    Each platform takes the languages that it can compile, so one list may serve them all.
    """
    suffixes = {suffix for each in platforms.known().values() for suffix in _suffixes(each)}
    files = expand(patterns)
    for path in files:
        if path.suffix not in suffixes:
            raise Error(
                f"{path} is in sources, and is no source file",
                needs=f"a name that ends in {', '.join(sorted(_suffixes(platform)))}",
                fix="take it out; headers are followed without being listed",
            )
    return [path for path in files if path.suffix in _suffixes(platform)]


def _suffixes(platform: Platform) -> set[str]:
    return {*CXX_SUFFIXES, *(Path(name).suffix for name in platform.sources)}
