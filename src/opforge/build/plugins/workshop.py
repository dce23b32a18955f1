"""The folder that one plugin is built in, and the commands run there.

As for kernels, commands reach the project and MindSpore through links with plain names.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opforge.build import inputs
from opforge.build.jobs import free_memory_bytes, job_count
from opforge.build.plugins.installation import Installation
from opforge.build.plugins.settings import Plugin

PROJECT, MINDSPORE, SHADOW = "_project", "_mindspore", "_shadow"
OPTIMISATION = "-O1"
"""A pass runs once for each graph, and higher levels only lengthen the build."""
LINK_FLAGS = ("-Wl,--no-undefined", "-Wl,--as-needed")
_JOB_MEMORY_BYTES = 3 << 29


class StepFailed(Exception):
    """Its text is what the failing command printed."""


@dataclass
class Workshop:
    plugin: Plugin
    home: Path
    installation: Installation
    compiler: tuple[str, ...]
    folder: Path
    log: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._links = {PROJECT: self.home, MINDSPORE: self.installation.root}
        for name, target in self._links.items():
            (self.folder / name).symlink_to(target)
        (self.folder / SHADOW / "include").mkdir(parents=True)
        for name, text in self.installation.shadow_headers().items():
            (self.folder / SHADOW / name).write_text(text, errors="surrogateescape")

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

    def run(self, command: Sequence[str], **environment: str) -> None:
        environment |= {
            "LC_ALL": "C",
            "CXX": shlex.join(self.compiler),
            "CCACHE_BASEDIR": str(self.folder),
            "MINDSPORE_ROOT": str(self.folder / MINDSPORE),
        }
        try:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise StepFailed(f"error: cannot run {command[0]}: {error.strerror}") from None
        output = self.with_real_paths(os.fsdecode(done.stdout))
        self.log.append(f"$ {shlex.join(command)}\n{output}")
        if done.returncode != 0:
            if "ccache: error" in output and "CCACHE_DISABLE" not in environment:
                return self.run(command, CCACHE_DISABLE="1")  # Its own cache is unusable.
            raise StepFailed(output or f"{command[0]} ended with status {done.returncode}")
        return None

    def with_real_paths(self, text: str) -> str:
        start = rf"(?:{re.escape(str(self.folder))}/|(?<![\w/.])(?:\.\.?/)*)"
        pattern = rf"{start}({'|'.join(self._links)})(?=/)"
        return re.sub(pattern, lambda match: str(self._links[match[1]]), text)

    def outside(self, paths: Iterable[str]) -> set[str]:
        """The real paths of those files that the build did not make."""
        real = (Path(self.with_real_paths(path)) for path in paths)
        return {str(p) for p in real if p.is_absolute() and not p.is_relative_to(self.folder)}

    def prerequisites(self, depfiles: Iterable[Path]) -> set[str]:
        texts = (os.fsdecode(depfile.read_bytes()) for depfile in depfiles)
        return self.outside(path for text in texts for path in inputs.read_depfile(text))
