"""The folder that one plugin is built in, with links to the project and to MindSpore."""

import os
import shlex
from pathlib import Path

from opforge.build.jobs import free_memory_bytes, job_count
from opforge.build.plugins.installation import Installation
from opforge.build.plugins.settings import Plugin
from opforge.build.recipe import Compiler
from opforge.build.scratch import Scratch
from opforge.build.witness import Witness
from opforge.platforms.base import TRACE

PROJECT, MINDSPORE, SHADOW = "_project", "_mindspore", "_shadow"
OPTIMISATION = "-O1"
"""A pass runs once for each graph, and higher levels only lengthen the build."""
LINK_FLAGS = ("-Wl,--no-undefined", "-Wl,--as-needed", TRACE)
_JOB_MEMORY_BYTES = 3 << 29


class Workshop(Scratch):
    def __init__(
        self,
        plugin: Plugin,
        home: Path,
        installation: Installation,
        compiler: Compiler,
        folder: Path,
    ) -> None:
        super().__init__(folder, {PROJECT: home, MINDSPORE: installation.root})
        self.plugin, self.home, self.installation = plugin, home, installation
        self.compiler = compiler.toolchain.compiler
        self.variables |= {
            "CXX": shlex.join(self.compiler),
            "CCACHE_BASEDIR": str(folder),
            "MINDSPORE_ROOT": str(folder / MINDSPORE),
        }
        self.witness = Witness(self, compiler, [home])
        (folder / SHADOW / "include").mkdir(parents=True)
        for name, text in installation.shadow_headers().items():
            (folder / SHADOW / name).write_text(text, errors="surrogateescape")
        self.witness.configured(map(str, installation.files_read()))
        self.witness.before_compiling(plugin.flags)

    @property
    def jobs(self) -> int:
        return job_count(_JOB_MEMORY_BYTES, free_memory_bytes())

    @property
    def own_include(self) -> list[str]:
        return [SHADOW, *(os.path.join(PROJECT, folder) for folder in self.plugin.include)]

    @property
    def system_include(self) -> list[str]:
        return [f"{MINDSPORE}/{folder}" for folder in self.installation.include_folders()]

    @property
    def libraries(self) -> list[str]:
        return [path.stem.removeprefix("lib") for path in self.installation.libraries]
