"""Decides how one kernel is compiled and linked, without running anything."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.build.cache import Shelf, Slot, key_of
from opforge.build.header import generate_header
from opforge.errors import Error
from opforge.platforms import Platform, Toolchain
from opforge.project.model import OperatorFolder

if TYPE_CHECKING:
    from opforge.deps import Dependency

INCLUDE = Path(__file__).resolve().parents[1] / "include"
DEPFILE, OBJECT, LIBRARY = "kernel.d", "kernel.o", "kernel.so"

_COMPILER_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH"),
    *("GCC_EXEC_PREFIX", "LD_RUN_PATH", "CCC_OVERRIDE_OPTIONS"),
)


def compiler_variables(*more: str) -> dict[str, str]:
    """The settings in the environment that change what the tools make."""
    return {name: os.environ[name] for name in (*_COMPILER_VARIABLES, *more) if name in os.environ}


@dataclass(frozen=True)
class Compiler:
    """A platform's toolchain, as found at one moment."""

    platform: Platform
    toolchain: Toolchain

    @cached_property
    def default_archs(self) -> tuple[str, ...]:
        return self.platform.default_archs(self.toolchain)


class Request:
    """What a project says about one kernel. None of it depends on the machine's toolchain."""

    def __init__(self, folder: OperatorFolder, platform: Platform, source: Path | None) -> None:
        self.folder, self.platform = folder, platform
        self._is_plugins = source is not None
        source = source or folder.source(platform)
        assert source is not None
        self.source = source
        self.header = generate_header(folder.contract)
        self.options = folder.options(platform)
        self.recipes = folder.project.settings.sections.get("deps", {})
        self.variables = compiler_variables(*platform.compiler_variables)
        self.own_folders = (folder.project.home or folder.project.root, source.parent)
        options = astuple(replace(self.options, archs=()))
        recipes = self.recipes if self.options.needs else None
        key = key_of(source, self.header, options, recipes, INCLUDE)
        self.shelf = Shelf(folder.name, platform.name, key)

    def command(self, archs: Sequence[str]) -> str:
        """What a user runs to build it."""
        if self._is_plugins:
            return f"any program that registers {self.source} and calls {self.folder.name}"
        place = self.folder.project.home or self.folder.project.root
        words = ["opforge", "build", str(place), "--platform", self.platform.name]
        return shlex.join([*words, *(word for arch in archs for word in ("--arch", arch))])


@dataclass(frozen=True)
class Recipe:
    request: Request
    compiler: Compiler
    archs: tuple[str, ...]
    files: Mapping[str, str]
    """Generated into the scratch folder."""
    include_links: Mapping[str, Path]
    library_links: Mapping[str, Path]
    """Also kept beside the finished library, whose run path names them."""
    compile: tuple[str, ...]
    link: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.request.folder.name

    @property
    def platform(self) -> Platform:
        return self.request.platform

    @property
    def source(self) -> Path:
        return self.request.source

    @cached_property
    def slot(self) -> Slot:
        """Its key covers everything but the contents of the files and programs that are used."""
        links = (self.include_links, self.library_links)
        key = key_of(self.archs, links, self.compile, self.link, self.request.variables)
        return self.request.shelf.slot(key)


def make_recipe(
    request: Request,
    compiler: Compiler,
    archs: tuple[str, ...],
    dependencies: Sequence["Dependency"],
) -> Recipe:
    platform = compiler.platform
    toolchain = platform.toolchain_for(compiler.toolchain, request.source)
    name, source, options = request.folder.name, request.source, request.options
    include = [*options.include, *(path for found in dependencies for path in found.include)]
    library_dirs = [*options.library_dirs, *(found.library.parent for found in dependencies)]
    libraries = [*options.libraries, *(f":{found.library.name}" for found in dependencies)]
    for folder in (*include, *library_dirs):
        if not os.path.isdir(folder):
            raise Error(f"the build settings of {name} name {folder}, which is no folder")

    searched = {"_opforge": INCLUDE} | {f"_include{i}": path for i, path in enumerate(include)}
    library_links = {f"_lib{i}": path for i, path in enumerate(library_dirs)}
    # A stub includes the source, because drivers resolve the path of the file they are given.
    stub = f"{name[:100]}_kernel{source.suffix}"
    return Recipe(
        request=request,
        compiler=compiler,
        archs=archs,
        files={"op.h": request.header, stub: f'#include "_source/{source.name}"\n'},
        include_links={"_source": source.parent, **searched},
        library_links=library_links,
        compile=(
            *platform.compile_command(toolchain, archs),
            *("-I.", *(f"-I{link}" for link in searched)),
            *options.flags,
            *platform.depfile_flags(DEPFILE),
            *("-c", stub, "-o", OBJECT),
        ),
        link=(
            *platform.link_command(toolchain, archs),
            *(OBJECT, "-o", LIBRARY),
            *(f for link in library_links for f in (f"-L{link}", f"-Wl,-rpath,$ORIGIN/{link}")),
            *(f"-l{library}" for library in libraries),
            *options.link_flags,
            *platform.runtime_libraries(toolchain),
        ),
    )


def parse_archs(platform: Platform, texts: Sequence[str]) -> tuple[str, ...]:
    archs = []
    for text in texts:
        if (arch := platform.parse_arch(text)) is None:
            raise Error(f"{text!r} is not an architecture of {platform.name}")
        archs.append(arch)
    return tuple(sorted(set(archs)))
