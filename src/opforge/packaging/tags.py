"""Works out which Linux systems a wheel's native files can load on."""

import platform
import re
import sysconfig
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from opforge.binaries.elf import Elf
from opforge.errors import Error
from opforge.platforms.dynamic import SYSTEM_LIBRARY
from opforge.platforms.tools import release

_OLDEST_GLIBC = 17
# For each manylinux_2_N, the newest symbol versions of GCC's runtime that all its systems have.
# From auditwheel's policy, taking the lower where x86-64 and aarch64 differ.
_RUNTIMES: dict[int, dict[str, tuple[int, ...]]] = {
    17: {"GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 7, 0)},
    24: {"GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 10), "GCC": (4, 7, 0)},
    27: {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    31: {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    34: {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    35: {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (11, 0)},
    39: {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}
_UNNUMBERED = {"GLIBC_ABI_DT_RELR": 36, "CXXABI_TM_1": 17, "CXXABI_FLOAT128": 24}
_MACHINES = {"x86-64 (64-bit)": "x86_64", "aarch64 (64-bit)": "aarch64"}


@dataclass(frozen=True)
class Linkage:
    """What a native file asks of the loader."""

    machine: str
    links: tuple[str, ...] = ()
    """The shared libraries that are no part of every system."""
    versions: frozenset[str] = frozenset()
    """The symbol versions that it needs from those that are, such as GLIBC_2.34."""


def read_linkage(path: Path) -> Linkage | None:
    """None for a file that the host's loader has nothing to do with, such as a GPU's code."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
    elf = Elf(path)
    if (machine := _MACHINES.get(elf.processor)) is None:
        return None
    needed = elf.versions_needed.values()
    versions = {version for library, version, _ in needed if SYSTEM_LIBRARY.fullmatch(library)}
    if "libmvec.so.1" in elf.needed:
        versions.add("GLIBC_2.24")  # No earlier manylinux promises that library.
    foreign = tuple(name for name in elf.needed if not SYSTEM_LIBRARY.fullmatch(name))
    return Linkage(machine, foreign, frozenset(versions))


def platform_tag(files: Iterable[Path]) -> str:
    """The widest tag that is true of a wheel of these files."""
    native = {path: linkage for path in files if (linkage := read_linkage(path))}
    return choose_tag(native.values(), {path.name for path in native}, _host())


def choose_tag(
    linkages: Collection[Linkage], packed: Collection[str], host: tuple[str, int]
) -> str:
    """`packed` names the wheel's own libraries. `host` is our processor, and our glibc 2.N."""
    if not linkages:
        return "any"
    host_machine, host_glibc = host
    machine, *others = sorted({linkage.machine for linkage in linkages})
    if others:
        raise Error(
            "a wheel can hold native files for one kind of processor only",
            found=" and ".join([machine, *others]),
            fix="remove the others from the package, or exclude them from the wheel",
        )
    glibcs = [_oldest_glibc(version) for linkage in linkages for version in linkage.versions]
    glibc = max([_OLDEST_GLIBC, *filter(None, glibcs)])
    whole = all(name in packed for linkage in linkages for name in linkage.links)
    # A new compiler on an old system can ask for a tag that pip would refuse on that very system.
    installable = machine != host_machine or glibc <= host_glibc
    if whole and None not in glibcs and installable:
        return f"manylinux_2_{glibc}_{machine}"
    return f"linux_{machine}"


def _oldest_glibc(version: str) -> int | None:
    """The N of the first manylinux_2_N that has this symbol version."""
    if not (match := re.fullmatch(r"([A-Z]+)_(\d+(?:\.\d+)+)", version)):
        return _UNNUMBERED.get(version)
    family, number = match[1], release(match[2])
    if family == "GLIBC":
        return number[1]
    return next((n for n, newest in _RUNTIMES.items() if number <= newest.get(family, ())), None)


def _host() -> tuple[str, int]:
    library, version = platform.libc_ver()
    glibc = release(version)[1] if library == "glibc" else 0
    return sysconfig.get_platform().removeprefix("linux-"), glibc
