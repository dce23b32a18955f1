"""What is asked of the builder, and the commands that answer it. Nothing here runs one."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.build.cache import Bucket, Slot
from opforge.digests import key_of
from opforge.errors import Error
from opforge.platforms import Platform, Toolchain

if TYPE_CHECKING:
    from opforge.build.compile import Workspace

INCLUDE = Path(__file__).resolve().parents[1] / "include"
DEPFILE, OBJECT, LIBRARY = "kernel.d", "kernel.o", "kernel.so"

Archs = tuple[str, ...]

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
    def default_archs(self) -> Archs:
        return self.platform.default_archs(self.toolchain)


class Request(ABC):
    """What a project says about one library. None of it depends on the machine's toolchain."""

    name: str
    platform: Platform
    """Whose compiler builds it."""
    target: str
    """What it is for, as messages give it: cuda, cuda_hopper or mindspore."""
    archs: Archs = ()
    """Those that its settings name."""
    flags: Sequence[str]
    """The project's own."""
    variables: Mapping[str, str]
    own_folders: Sequence[Path]
    bucket: Bucket
    entry_point: str
    entry_macro: str
    """What a source writes to define that."""

    @abstractmethod
    def recipe(self, compiler: Compiler, archs: Archs) -> "Recipe":
        """Raises Unavailable if something that the build needs is absent."""

    @abstractmethod
    def command(self, archs: Archs) -> str:
        """What a user runs to build it."""

    def before_compiling(self) -> None:  # noqa: B027
        """Called when the cache did not have it."""

    def title(self, archs: Archs) -> str:
        return f"{self.name} for {self.target}" + (f" ({', '.join(archs)})" if archs else "")


@dataclass(frozen=True)
class Recipe:
    """Makes a library or, for one of its parts, an object."""

    request: Request
    compiler: Compiler
    archs: Archs = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """Generated into the scratch folder."""
    links: Mapping[str, Path] = field(default_factory=dict)
    """How the commands reach other folders from there."""
    kept_links: Mapping[str, Path] = field(default_factory=dict)
    """More, which are also put beside the finished library, whose run path names them."""
    source: Path | None = None
    compile: tuple[str, ...] = ()
    parts: tuple["Recipe", ...] = ()
    link: tuple[str, ...] = ()
    steps: Callable[["Workspace"], Path] | None = None
    """Makes the library with another build system. `compile` then only names its tools."""
    watched: tuple[Path, ...] = ()
    """Files that decided the commands."""
    folder: Path | None = None
    """To build in and keep, in place of a temporary one."""

    @cached_property
    def slot(self) -> Slot:
        """Its key covers everything but the contents of the files and programs that are used."""
        request = self.request
        described = (self.archs, self.links, self.compile, request.variables, self.folder)
        if self.source and not self.link:
            # Unlike the library's bucket, this outlasts a new contract or list of sources.
            bucket = Bucket(request.name, request.target, key_of(self.source), objects=True)
            return bucket.slot(key_of(*described), self.files)
        parts = [part.slot.path for part in self.parts]
        return request.bucket.slot(key_of(*described, self.kept_links, parts, self.link))

    def of_sources(
        self,
        sources: Sequence[Path],
        compile_with: Sequence[str],
        link_with: Sequence[str],
        libraries: Sequence[str],
        real_paths: bool = False,
    ) -> "Recipe":
        """This recipe, compiling each source and linking them. Several are cached one by one.

        `real_paths` has debug information name the sources where they are.
        """
        units = [self._compiling(source, compile_with, real_paths) for source in sources]
        if len(units) == 1:
            return replace(units[0], link=(*link_with, OBJECT, "-o", LIBRARY, *libraries))
        objects = map(part_object, range(len(units)))
        link = (*link_with, *objects, "-o", LIBRARY, *libraries)
        parts = tuple(replace(unit, kept_links={}, folder=None) for unit in units)
        return replace(self, parts=parts, link=link)

    def _compiling(self, source: Path, command: Sequence[str], real_paths: bool) -> "Recipe":
        # A stub includes the source, because drivers resolve the path of the file they are given.
        stub = f"{self.request.name[:100]}_kernel{source.suffix}"
        path = str(source) if real_paths and _includable(source) else f"_source/{source.name}"
        if not _includable(path):
            raise Error(f"{source} cannot be compiled under that name", fix="rename it")
        depfile = self.compiler.platform.depfile_flags(DEPFILE)
        return replace(
            self,
            files={**self.files, stub: f'#include "{path}"\n'},
            links={**self.links, "_source": source.parent},
            source=source,
            compile=(*command, *depfile, "-c", stub, "-o", OBJECT),
        )


def part_object(index: int) -> str:
    return f"part{index}.o"


def _includable(path: str | Path) -> bool:
    return not re.search(r'["\\\r\n]', str(path))
