"""Decides how one kernel is compiled and linked."""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.build.archs import parse_archs
from opforge.build.cache import Bucket
from opforge.build.header import generate_header
from opforge.build.modes import Mode
from opforge.build.recipe import INCLUDE, Archs, Compiler, Recipe, Request, compiler_variables
from opforge.digests import key_of
from opforge.errors import Error
from opforge.folders import cache_root, is_plain
from opforge.platforms import Platform, Toolchain
from opforge.project.model import OperatorFolder

if TYPE_CHECKING:
    from opforge.deps import Dependency


class KernelRequest(Request):
    entry_point, entry_macro = "opforge_kernel", "OPFORGE_KERNEL"

    def __init__(
        self,
        folder: OperatorFolder,
        platform: Platform,
        kernel: str | Path | None = None,
        mode: Mode = "release",
    ) -> None:
        """`kernel` names one of the folder's, by default the plain one, or is a plugin's source."""
        self.folder, self.name, self.platform, self.mode = folder, folder.name, platform, mode
        self.target = kernel if isinstance(kernel, str) else platform.name
        self.options = options = folder.options(platform, self.target)
        self._is_plugins = isinstance(kernel, Path)
        self.sources = (
            [kernel] if isinstance(kernel, Path) else folder.sources(platform, self.target)
        )
        self.header = generate_header(folder.contract)
        self.archs, self.flags = parse_archs(platform, options.archs), options.flags
        self.recipes = folder.project.settings.sections.get("deps", {})
        self.variables = compiler_variables(*platform.compiler_variables)
        self.own_folders = (folder.project.home or folder.project.root, self.sources[0].parent)
        settings = astuple(replace(options, archs=())), self.recipes if options.needs else None
        key = key_of(self.sources, self.header, settings, INCLUDE, mode)
        self.bucket = Bucket(folder.name, self.target, key)

    def before_compiling(self) -> None:
        """Keep the editor's op.h up with the contract, once it has been asked for."""
        with contextlib.suppress(OSError):
            if self.editor_header.exists() and not self._is_plugins:
                self.editor_header.write_bytes(self.header.encode())

    @property
    def editor_header(self) -> Path:
        return cache_root() / "editor" / f"{self.name[:100]}-{key_of(self.folder.path)}" / "op.h"

    def command(self, archs: Archs) -> str:
        if self._is_plugins:
            return f"any program that registers {self.sources[0]} and calls {self.name}"
        words = ["opforge", "build", str(self.own_folders[0]), "--platform", self.platform.name]
        return shlex.join([*words, *(word for arch in archs for word in ("--arch", arch))])

    def recipe(self, compiler: Compiler, archs: Archs) -> Recipe:
        platform, options = self.platform, self.options
        toolchain = self.toolchain(compiler)
        dependencies = self.dependencies()
        linked = [found.library for found in dependencies if found.library]
        include = self.include_folders(dependencies)
        library_dirs = [*options.library_dirs, *(library.parent for library in linked)]
        for folder in (*include, *library_dirs):
            if not os.path.isdir(folder):
                raise Error(f"the build settings of {self.name} name {folder}, which is no folder")

        links = {f"_include{i}": path for i, path in enumerate(include)}
        kept_links = {f"_lib{i}": path for i, path in enumerate(library_dirs)}
        # Debuggers and sanitizers show the paths that the compiler saw. Only the host's compiler
        # is known to keep any path away from a shell.
        real_paths, safe = self.mode != "release", toolchain.compiler == toolchain.host_compiler
        searched = (
            f"-I{path if real_paths and (safe or is_plain(path)) else link}"
            for link, path in links.items()
        )
        compile_with = [*platform.compile_command(toolchain, archs), "-I.", *searched, *self.flags]
        link_with = platform.link_command(toolchain, archs)
        if self.mode == "debug":
            compile_with = [word for word in compile_with if not re.fullmatch(r"-O\w*", word)]
            compile_with += platform.debug_flags
        elif self.mode == "sanitize":
            sanitizer = platform.sanitizer(toolchain)
            compile_with += sanitizer.flags
            link_with += sanitizer.link_flags
        libraries = [
            *(f for link in kept_links for f in (f"-L{link}", f"-Wl,-rpath,$ORIGIN/{link}")),
            *(f"-l{name}" for name in (*options.libraries, *(f":{each.name}" for each in linked))),
            *options.link_flags,
            *platform.runtime_libraries(toolchain),
        ]
        recipe = Recipe(self, compiler, archs, {"op.h": self.header}, links, kept_links)
        return recipe.of_sources(self.sources, compile_with, link_with, libraries, real_paths)

    def toolchain(self, compiler: Compiler) -> Toolchain:
        """The platform's whole one, unless none of the sources needs that."""
        needed = [self.platform.toolchain_for(compiler.toolchain, each) for each in self.sources]
        return compiler.toolchain if compiler.toolchain in needed else needed[0]

    def dependencies(self) -> list["Dependency"]:
        if not self.options.needs:
            return []
        # Importing this is a tenth of a cached build's time, and most kernels need none.
        from opforge import deps

        return [deps.locate(name, self.recipes) for name in self.options.needs]

    def include_folders(self, dependencies: Sequence["Dependency"]) -> list[Path]:
        theirs = (path for found in dependencies for path in found.include)
        return [INCLUDE, *self.options.include, *theirs]
