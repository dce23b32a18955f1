"""Decides how one kernel is compiled and linked, without running anything but version probes.

Commands run in a scratch folder and reach users' folders through links with plain names. Vendor
drivers hand paths to a shell, so this is what keeps `$`, `:` and spaces harmless. It also keeps
absolute paths out of the library, and lets ccache share work between checkouts.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.build.header import generate_header
from opforge.build.settings import BuildOptions
from opforge.contract import Contract
from opforge.errors import Error
from opforge.platforms import Platform, Toolchain
from opforge.platforms.tools import ask

if TYPE_CHECKING:
    from opforge.deps import Dependency

INCLUDE = Path(__file__).resolve().parents[1] / "include"
DEPFILE, OBJECT, LIBRARY = "kernel.d", "kernel.o", "kernel.so"

_COMPILER_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH"),
    *("GCC_EXEC_PREFIX", "LD_RUN_PATH"),
)


@dataclass(frozen=True)
class Compiler:
    """A platform's toolchain, as found at one moment."""

    platform: Platform
    toolchain: Toolchain

    @cached_property
    def identity(self) -> list[object]:
        """The version sees through wrapper scripts; the file's stamp catches patched builds."""
        identity: list[object] = []
        for command in dict.fromkeys([self.toolchain.compiler, self.toolchain.host_compiler]):
            stat = os.stat(command[0])
            identity += [stat.st_size, stat.st_mtime_ns, ask([*command, "--version"])]
        names = (*_COMPILER_VARIABLES, *self.platform.compiler_variables)
        return [*identity, {name: os.environ.get(name) for name in names}]

    @cached_property
    def default_archs(self) -> tuple[str, ...]:
        return self.platform.default_archs(self.toolchain)


@dataclass(frozen=True)
class Recipe:
    name: str
    platform: Platform
    archs: tuple[str, ...]
    source: Path
    files: Mapping[str, str]
    """Generated into the scratch folder."""
    include_links: Mapping[str, Path]
    library_links: Mapping[str, Path]
    """Also kept beside the finished library, whose run path names them."""
    compile: tuple[str, ...]
    link: tuple[str, ...]
    linked_files: tuple[Path, ...]
    key: str
    """Covers everything but the contents of the files that the build reads."""


def make_recipe(
    contract: Contract,
    source: Path,
    compiler: Compiler,
    options: BuildOptions,
    archs: Sequence[str] = (),
    dependencies: Sequence["Dependency"] = (),
) -> Recipe:
    platform, toolchain = compiler.platform, compiler.toolchain
    chosen = parse_archs(platform, archs or options.archs) or compiler.default_archs
    include = [*options.include, *(path for found in dependencies for path in found.include)]
    library_dirs = [*options.library_dirs, *(found.library.parent for found in dependencies)]
    libraries = [*options.libraries, *(f":{found.library.name}" for found in dependencies)]
    for folder in (*include, *library_dirs):
        if not folder.is_dir():
            raise Error(f"the build settings of {contract.name} name {folder}, which is no folder")

    searched = {"_opforge": INCLUDE} | {f"_include{i}": path for i, path in enumerate(include)}
    include_links = {"_source": source.parent, **searched}
    library_links = {f"_lib{i}": path for i, path in enumerate(library_dirs)}
    # A stub includes the source, because drivers resolve the path of the file they are given.
    stub = f"{contract.name}_kernel{source.suffix}"
    files = {"op.h": generate_header(contract), stub: f'#include "_source/{source.name}"\n'}
    compile_command = (
        *platform.compile_command(toolchain, chosen),
        *("-I.", *(f"-I{link}" for link in searched)),
        *options.flags,
        *platform.depfile_flags(DEPFILE),
        *("-c", stub, "-o", OBJECT),
    )
    link_command = (
        *platform.link_command(toolchain, chosen),
        *(OBJECT, "-o", LIBRARY),
        *(flag for link in library_links for flag in (f"-L{link}", f"-Wl,-rpath,$ORIGIN/{link}")),
        *(f"-l{name}" for name in libraries),
        *options.link_flags,
        *platform.runtime_libraries(toolchain),
    )
    linked_files = tuple(
        folder / file
        for folder in library_dirs
        for name in libraries
        for file in ([name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"])
    )
    described = [files, include_links, library_links, compile_command, link_command]
    key = hashlib.sha256(json.dumps([*described, compiler.identity], default=str).encode())
    return Recipe(
        name=contract.name,
        platform=platform,
        archs=chosen,
        source=source,
        files=files,
        include_links=include_links,
        library_links=library_links,
        compile=compile_command,
        link=link_command,
        linked_files=linked_files,
        key=key.hexdigest()[:20],
    )


def parse_archs(platform: Platform, texts: Sequence[str]) -> tuple[str, ...]:
    archs = []
    for text in texts:
        if (arch := platform.parse_arch(text)) is None:
            raise Error(f"{text!r} is not an architecture of {platform.name}")
        archs.append(arch)
    return tuple(sorted(set(archs)))
