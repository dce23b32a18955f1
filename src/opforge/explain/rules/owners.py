"""Tells from a path whose file it is."""

import posixpath
import re
from collections.abc import Iterable

from opforge.explain.diagnostic import Diagnostic, Place

_OWNERS = {
    "torch_npu": r"/torch_npu/include/",
    "torch": r"/(?:lib)?torch/(?:lib/)?include/|/include/(?:ATen|c10|torch/csrc)/",
    "MindSpore": r"/mindspore/include/",
    "CANN": r"/Ascend/(?:ascend-toolkit|cann|nnal|nnae|nnrt|latest)|/ascend-toolkit/|/tikcpp/",
    "CUDA": r"/(?:local|opt)/cuda[^/]*/|/CUDA/v[\d.]+/|/targets/\w+-linux/|/nvidia/\w+/include/"
    r"|/cuda[-_/]?\d[^/]*/(?:bin/)?include/|/include/crt/|^/usr/include/cuda",
    "ROCm": r"/rocm[^/]*/(?:include|lib|llvm|hip)/|/include/hip/",
    "the C++ library": r"/include/c\+\+/|/lib/gcc/|/lib/clang/|/MSVC/[\d.]+/include/",
    "the system": r"^/usr/(?:local/)?include/|/Windows Kits/|/sysroot/usr/|/include/python3",
    "opforge": r"/opforge/include/",
    "a dependency": r"/(?:site|dist)-packages/[^/]+/include/"
    r"|(?:^|/)(?:third[-_]?party|3rdparty|_deps)/",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _OWNERS.items()}


def owner(file: str) -> str:
    """The library that a file belongs to, or "" for the user's own."""
    path = posixpath.normpath(file.replace("\\", "/"))
    return next((name for name, pattern in _PATTERNS.items() if pattern.search(path)), "")


def own_place(diagnostic: Diagnostic) -> Place | None:
    """The user's line that has the error, asked for the template, or declared the name first."""
    previous = (place for place, text, _ in diagnostic.notes if "previous" in text)
    return _first_own([diagnostic.place, *diagnostic.instantiations, *previous])


def entry(diagnostic: Diagnostic) -> Place | None:
    """The user's last #include on the way to the error."""
    return _first_own(reversed(diagnostic.includes))


def _first_own(places: Iterable[Place | None]) -> Place | None:
    return next((place for place in places if place and not owner(place.file)), None)
