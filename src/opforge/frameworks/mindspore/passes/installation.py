"""Finds MindSpore without importing it, and reads how it was compiled from its own library."""

import importlib.util
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opforge.binaries.elf import Elf
from opforge.errors import Error, Unavailable
from opforge.platforms.system import search

_INCLUDE = (
    *("include", "include/mindspore", "include/mindspore/ccsrc", "include/mindspore/ccsrc/include"),
    *("include/mindspore/core", "include/mindspore/core/include"),
    *("include/mindspore/ops", "include/mindspore/ops/include"),
    *("include/third_party", "include/third_party/include"),
    *("include/third_party/robin_hood_hashing", "."),
)
_LIBRARIES = ("backend_common", "core", "common", "ops")
_MARKER = "include/mindspore/core/include/base/base.h"
_HASH_HEADER = "include/third_party/robin_hood_hashing/include/robin_hood.h"
_SET_ALIAS = "using unordered_set = detail::Table<"

_TELLTALE = "_ZN9mindspore3opt10PatternMap5EraseE"
"""PatternMap::Erase takes a set of strings, so its name spells out both of their types."""


class Abi(NamedTuple):
    """What a plugin and the MindSpore that loads it must agree on."""

    version: str
    commit: str
    processor: str
    cxx11_strings: bool
    string_sets: str
    """std, or the layout of robin_hood's: flat or node."""

    def __str__(self) -> str:
        strings = "new" if self.cxx11_strings else "old"
        return (
            f"MindSpore {self.version} (commit {self.commit or 'unknown'}, {self.processor}, "
            f"{strings} string ABI, {self.string_sets} hash sets)"
        )


@dataclass(frozen=True)
class Installation:
    root: Path
    """The folder of the mindspore package."""

    @cached_property
    def version(self) -> str:
        if version := search(self.root / "version.py", r"""__version__\s*=\s*["']([^"']+)"""):
            return version
        raise Error(f"cannot tell the version of the MindSpore at {self.root} from its version.py")

    @cached_property
    def libraries(self) -> list[Path]:
        paths = (self.root / f"lib/libmindspore_{name}.so" for name in _LIBRARIES)
        return [path for path in paths if path.is_file()]

    @cached_property
    def abi(self) -> Abi:
        library = Elf(self.root / "lib/libmindspore_backend_common.so")
        name = next((each for each in library.symbols.exported if each.startswith(_TELLTALE)), None)
        if name is None:
            raise Error(
                f"cannot tell how MindSpore {self.version} lays out its hash tables",
                needs=f"opt::PatternMap::Erase among the symbols of {library.path}",
                fix="use MindSpore 2.9 or 2.10, or a newer opforge",
            )
        layout = re.search(r"10robin_hood6detail5TableILb([01])E", name)
        return Abi(
            version=self.version,
            commit=search(self.root / ".commit_id", r"\[sha1\]:(\w+)") or "",
            processor=library.processor,
            cxx11_strings="__cxx11" in name,
            string_sets=("node", "flat")[int(layout[1])] if layout else "std",
        )

    def definitions(self) -> list[str]:
        strings = f"_GLIBCXX_USE_CXX11_ABI={int(self.abi.cxx11_strings)}"
        return [strings] if self.abi.string_sets == "std" else [strings, "ENABLE_FAST_HASH_TABLE=1"]

    def include_folders(self) -> list[str]:
        """From the root."""
        # Without its hash header MindSpore's own fall back, silently, to another layout.
        for header in [_MARKER] if self.abi.string_sets == "std" else [_MARKER, _HASH_HEADER]:
            if not (self.root / header).is_file():
                raise Error(
                    f"the MindSpore at {self.root} lacks its headers",
                    needs=header,
                    fix="reinstall it from its wheel",
                )
        return [folder for folder in _INCLUDE if (self.root / folder).is_dir()]

    def files_read(self) -> list[Path]:
        """Those that decide a plugin's flags and shadow headers."""
        return [*self.libraries, self.root / _HASH_HEADER]

    def shadow_headers(self) -> dict[str, str]:
        """Headers to be found before MindSpore's own.

        robin_hood lays a set out flat if moving its key cannot throw, and that changed for old-ABI
        strings between GCC 7 and GCC 9. So the library's choice is written into the header.
        """
        if self.abi.string_sets == "std":
            return {}
        text = (self.root / _HASH_HEADER).read_text(errors="surrogateescape")
        if text.count(_SET_ALIAS) != 1:
            raise Error(
                f"cannot match the hash tables of {self.abi}",
                needs=f"`{_SET_ALIAS}` once in {self.root / _HASH_HEADER}",
            )
        is_string = "std::is_same<Key, std::string>::value"
        choice = f"{is_string} || " if self.abi.string_sets == "flat" else f"!{is_string} && "
        return {"include/robin_hood.h": text.replace(_SET_ALIAS, _SET_ALIAS + choice)}


def find_installation() -> Installation:
    """MINDSPORE_ROOT, else the installed package. A wrong setting is a failure, not an absence."""
    if setting := os.environ.get("MINDSPORE_ROOT", "").strip():
        given = Path(os.path.expanduser(setting)).absolute()
        for root in (given / "mindspore", given):
            if (root / "version.py").is_file():
                return Installation(root.resolve())
        raise Error(
            f"MINDSPORE_ROOT names {given}, which holds no MindSpore",
            needs="the folder of the mindspore package, with version.py, include and lib",
            fix="correct or unset it",
        )
    spec = importlib.util.find_spec("mindspore")
    if spec is None or spec.origin is None:  # Any folder of that name is a namespace package.
        raise Unavailable("MindSpore is not installed, and MINDSPORE_ROOT is not set")
    return Installation(Path(spec.origin).resolve().parent)
