"""Says whether a binary will load and run here, and why not."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opforge import platforms
from opforge.binaries.demangle import demangle
from opforge.binaries.elf import Elf, Symbol
from opforge.binaries.loader import (
    GLOBAL_LIBRARY,
    Host,
    Library,
    Process,
    host_at,
    installed_frameworks,
    is_system_library,
    python_program,
)
from opforge.diagnose.abi.gpu_code import gpu_architectures, serves
from opforge.diagnose.abi.model import Problem
from opforge.diagnose.abi.refusals import dlopen_refusals, mapping_refusals
from opforge.diagnose.abi.symbols import Neighbours, string_abi, without_string_abi
from opforge.errors import Error, Unavailable

MAX_EXPLAINED = 200
"""Undefined symbols past this many are listed without a search for the nearest."""

_SYSTEM_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC)_")


@dataclass(frozen=True)
class Verdict:
    problems: list[Problem]
    libraries: dict[str, str | None]
    """Where each library that it needs, directly or not, was found."""
    gpu_archs: tuple[str, ...]
    notes: list[str]


def check(path: Path, against: Sequence[Path] = ()) -> Verdict:
    """A library is taken to be opened by this Python, with every symbol bound at once."""
    elf, python = Elf(path), Elf(python_program())
    if elf.processor != python.processor:
        detail = f"{path.name} is built for {elf.processor}, and this machine is {python.processor}"
        fix = "take the build for this processor, or rebuild it here"
        return Verdict([Problem("wrong-processor", detail, fix)], {}, (), [])
    is_program = elf.kind == "ET_EXEC" or bool(elf.interpreter and not elf.soname)
    if not is_program and not (elf.kind == "ET_DYN" and elf.is_dynamic):
        raise Error(
            f"{path} cannot be loaded: it is not a shared library or a program",
            found="an object file" if elf.kind == "ET_REL" else "a core dump or debug file",
            fix="name the linked library",
        )

    hosts = [host_at(folder) for folder in against if folder.is_dir()]
    preloaded = [Elf(file) for file in against if not file.is_dir()]
    hosts += [Host(str(file.path), {file.path.name: [file.path]}) for file in preloaded]
    in_use = hosts
    if not against and not is_program:
        hosts = installed_frameworks()
        in_use = _frameworks_needed(elf, python, hosts)
    process = Process(elf if is_program else python, in_use)
    shared = list(process.global_scope)
    for file in preloaded:
        shared += process.open(file) if file.processor == elf.processor else []
    imports = []
    for host in () if is_program else in_use:
        with contextlib.suppress(Error):  # Whatever of it the binary needs is examined below.
            for library in host.libraries.get(GLOBAL_LIBRARY, ())[:1]:
                shared += process.open(Elf(library))
            imports += [process.open(Elf(module)) for module in host.modules]
    scope = process.global_scope if is_program else process.open(elf)

    problems = list(_missing_libraries(scope, hosts))
    if is_program and elf.interpreter and not os.path.isfile(elf.interpreter):
        detail = f"{path.name} asks for the loader {elf.interpreter}, which is not here"
        problems.append(Problem("missing-library", detail, "rebuild it against this C library"))
    complete = not problems  # Otherwise any symbol may be in a library that was not found.
    problems += _missing_versions(scope)
    if complete:
        problems += _undefined_symbols(scope, shared, imports, hosts)
    notes = [
        f"it finds {', '.join(names)} through {host.name}, which must be loaded first"
        for host in hosts
        if (
            names := [n for n, found in scope[0].needs.items() if found and found.host == host.name]
        )
    ]
    problems += mapping_refusals([library.elf for library in scope])
    added = [library.elf for library in scope if library not in process.global_scope]
    problems += dlopen_refusals(added, python, notes)
    try:
        archs = gpu_architectures(path)
    except Unavailable as reason:
        archs = ()
        notes.append(f"its GPU architectures were not checked: {reason}")
    problems += _missing_gpu_code(path, archs, notes)
    libraries = {
        name: str(found.elf.path) if found else None
        for lib in scope
        for name, found in lib.needs.items()
    }
    return Verdict(problems, libraries, archs, notes)


def _frameworks_needed(elf: Elf, python: Elf, frameworks: list[Host]) -> list[Host]:
    """A framework's own copy of libgomp, say, matters only to a binary that needs the framework."""
    needs = {name for library in Process(python, frameworks).open(elf) for name in library.needs}
    return [
        framework
        for framework in frameworks
        if not all(map(is_system_library, needs & framework.libraries.keys()))
    ]


def _missing_libraries(scope: list[Library], hosts: Sequence[Host]) -> Iterator[Problem]:
    told = set()
    for library in scope:
        for name, found in library.needs.items():
            if found or name in told:
                continue
            told.add(name)
            detail = f"{library.elf.path.name} needs {name}"
            obstacle = library.obstacles.get(name)
            if isinstance(obstacle, Elf):
                detail += f", and {obstacle.path} is built for {obstacle.processor}"
                yield Problem("wrong-processor", detail, f"install {name} for this processor")
            elif obstacle:
                reason = str(obstacle).partition("\n")[0]
                yield Problem("missing-library", f"{detail}, but {reason}", "replace that file")
            else:
                stem = name.partition(".so")[0] + ".so"
                others = [n for host in hosts for n in host.libraries if n.startswith(stem)]
                detail += ", which was not found" + (f"; there is {others[0]}" if others else "")
                fix = "install it, add its folder to LD_LIBRARY_PATH, or name that with --against"
                yield Problem("missing-library", detail, fix)


def _lacking_versions(library: Library) -> dict[Library, list[str]]:
    lacking: dict[Library, list[str]] = {}
    for file, version, optional in library.elf.versions_needed.values():
        provider = library.needs.get(file)
        # A library without any versions gets only a warning from the loader.
        offered = provider.elf.versions_defined.values() if provider else ()
        if provider and offered and version not in offered and not optional:
            lacking.setdefault(provider, []).append(version)
    return lacking


def _missing_versions(scope: list[Library]) -> Iterator[Problem]:
    for library in scope:
        for provider, versions in _lacking_versions(library).items():
            wanted = max(versions, key=_version_order)
            family = re.sub(r"[\d.]+$", "", wanted)
            offered = [
                v
                for v in provider.elf.versions_defined.values()
                if re.fullmatch(re.escape(family) + r"[\d.]+", v)
            ]
            has = f"goes up to {max(offered, key=_version_order)}" if offered else "lacks it"
            detail = f"{library.elf.path.name} needs {wanted}, and {provider.elf.path} {has}"
            if wanted.startswith("GLIBC_"):
                yield Problem("glibc-too-old", detail, "rebuild it here, or use a newer system")
            elif _SYSTEM_VERSION.match(wanted):
                fix = f"load a newer {provider.elf.path.name}, or rebuild it with this compiler"
                yield Problem("libstdcxx-too-old", detail, fix)
            else:
                fix = f"install the release of {provider.elf.path.name} that it was built against"
                yield Problem("missing-version", detail, fix)


def _version_order(version: str) -> tuple[bool, list[int]]:
    return version.startswith("GLIBC"), [int(n) for n in re.findall(r"\d{1,9}", version)]


def _undefined_symbols(
    scope: list[Library],
    shared: list[Library],
    imports: list[list[Library]],
    hosts: Sequence[Host],
) -> Iterator[Problem]:
    """A library is bound when first loaded: a framework's own, among what its import loads."""
    neighbours = Neighbours([library.elf for library in dict.fromkeys(shared + scope)], hosts)
    explained = 0
    for library in scope:
        group = next(group for group in (shared, *imports, scope) if library in group)
        tables = [provider.elf.symbols for provider in dict.fromkeys(shared + group)]
        told = {version for versions in _lacking_versions(library).values() for version in versions}
        for symbol in library.elf.symbols.imported:
            if symbol.version not in told and not any(table.defines(symbol) for table in tables):
                explained += 1
                yield _explain(
                    symbol, library.elf, neighbours if explained <= MAX_EXPLAINED else None
                )


def _explain(symbol: Symbol, needer: Elf, neighbours: Neighbours | None) -> Problem:
    wanted = demangle(symbol.name)
    version = f"@{symbol.version}" if symbol.version else ""
    detail = f"{needer.path.name} needs {wanted}{version}"
    if neighbours and (holder := neighbours.unlinked_holder(symbol)):
        detail += f", which is in {holder}, but it is not linked to that"
        fix = "link it; or, if that library is loaded globally first, name the file with --against"
        return Problem("undefined-symbol", detail, fix)
    if neighbours is None or (nearest := neighbours.nearest(symbol.name)) is None:
        fix = "link the library or compile the source that defines it"
        return Problem("undefined-symbol", f"{detail}, which no library defines", fix)
    name, holder = nearest
    found = demangle(name)
    if found != wanted and without_string_abi(found) == without_string_abi(wanted):
        setting = f"-D_GLIBCXX_USE_CXX11_ABI={string_abi(found)}"
        detail += f"; {holder.name} has it with the other string ABI: {found}"
        return Problem("string-abi-mismatch", detail, f"rebuild it with {setting}")
    fix = f"rebuild it against this {holder.name}, or install the release that it was built for"
    return Problem("undefined-symbol", f"{detail}; the nearest, in {holder.name}, is {found}", fix)


def _missing_gpu_code(path: Path, archs: tuple[str, ...], notes: list[str]) -> Iterator[Problem]:
    listed = ", ".join(archs)
    # With code for a target that no platform knows, such as a generic one, nothing is certain.
    devices = [
        (platform, device)
        for platform in platforms.known().values()
        if archs and all(map(platform.parse_arch, archs))
        for device in platform.device_archs()
    ]
    for platform, device in dict.fromkeys(devices):
        if not any(serves(arch, device, platform) for arch in archs):
            detail = f"{path.name} has code for {listed}, and this GPU is {device}"
            yield Problem("missing-gpu-arch", detail, f"rebuild it for {device}")
    if archs and not devices:
        notes.append(f"it has code for {listed}, which was not checked against a GPU")
