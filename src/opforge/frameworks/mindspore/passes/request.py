"""Decides how one plugin is compiled and linked."""

import os
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from opforge import platforms
from opforge.build.cache import Bucket
from opforge.build.recipe import Archs, Compiler, Recipe, Request, compiler_variables
from opforge.digests import file_digest, key_of
from opforge.frameworks.mindspore.passes import cmake
from opforge.frameworks.mindspore.passes.installation import Installation
from opforge.frameworks.mindspore.passes.settings import Plugin
from opforge.platforms.base import TRACE
from opforge.project.kernels import anchored, expand

PLATFORM = "mindspore"
"""What a plugin has in place of a platform, among a build's targets."""
_PROJECT, _MINDSPORE, _SHADOW = "_project", "_mindspore", "_shadow"
_OPTIMISATION = "-O1"
"""A pass runs once for each graph, and higher levels only lengthen the build."""


class PluginRequest(Request):
    target, entry_point, entry_macro = PLATFORM, "CreatePlugin", "EXPORT_CUSTOM_PASS_PLUGIN"

    def __init__(self, plugin: Plugin, home: Path, installation: Installation) -> None:
        self._plugin, self._home, self._installation = plugin, home, installation
        self.name, self.flags, self.own_folders = plugin.name, plugin.flags, [home]
        self.platform = platforms.get("cpu")
        self.variables = compiler_variables(*cmake.VARIABLES if plugin.cmake else ())
        self._sources = expand(anchored(home, pattern) for pattern in plugin.sources)
        own_code = map(file_digest, sorted(Path(__file__).parent.glob("*.py")))  # It has the flags.
        files = self._sources or cmake.project_files(plugin, home)
        settings = (home, plugin.cmake, files, plugin.flags, plugin.include)
        key = key_of(*own_code, *settings, installation.root, installation.abi)
        self.bucket = Bucket(plugin.name, PLATFORM, key)

    def command(self, archs: Archs) -> str:
        return shlex.join(["opforge", "build", str(self._home), "--platform", PLATFORM])

    def recipe(self, compiler: Compiler, archs: Archs) -> Recipe:
        plugin, installation, cxx = self._plugin, self._installation, compiler.toolchain.compiler
        shadows = installation.shadow_headers()
        recipe = Recipe(
            self,
            compiler,
            files={f"{_SHADOW}/{name}": text for name, text in shadows.items()},
            links={_PROJECT: self._home, _MINDSPORE: installation.root},
            watched=tuple(installation.files_read()),
            folder=self._kept_folder(),
        )
        usage = cmake.Usage(
            definitions=installation.definitions(),
            flags=plugin.flags,
            optimisation=_OPTIMISATION,
            include=[_SHADOW, *(os.path.join(_PROJECT, folder) for folder in plugin.include)],
            system_include=[f"{_MINDSPORE}/{each}" for each in installation.include_folders()],
            link_flags=["-Wl,--no-undefined", "-Wl,--as-needed", TRACE],
            root=_MINDSPORE,
            libraries=[path.stem.removeprefix("lib") for path in installation.libraries],
        )
        if plugin.cmake is not None:
            source = os.path.join(_PROJECT, plugin.cmake)
            steps = partial(cmake.build, source, usage, installation.version, cxx)
            return replace(recipe, compile=(*cxx, cmake.find_cmake()), steps=steps)
        compile_with = [
            *(*cxx, "-std=c++17", usage.optimisation, "-fPIC"),
            *(f"-D{definition}" for definition in usage.definitions),
            *(f"-I{folder}" for folder in usage.include),
            *(f"-isystem{folder}" for folder in usage.system_include),
            *usage.flags,
        ]
        libraries = [f"-L{usage.root}/lib", *(f"-l{name}" for name in usage.libraries)]
        link_with = [*cxx, "-shared", *usage.link_flags]
        return recipe.of_sources(self._sources, compile_with, link_with, libraries)

    def _kept_folder(self) -> Path | None:
        """One under MS_PLUGIN_BUILD_DIR, where nothing else is touched."""
        if not (setting := os.environ.get("MS_PLUGIN_BUILD_DIR", "").strip()):
            return None
        key = key_of(self.bucket.path, self.variables, os.environ.get("CXX"))
        return Path(os.path.expanduser(setting)).resolve() / f"{self.name}-{key}"
