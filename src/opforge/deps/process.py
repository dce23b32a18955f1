"""Runs the steps of a source build: logged, with progress, and never outliving us."""

import contextlib
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from opforge.errors import BuildError
from opforge.platforms.process import started
from opforge.platforms.tools import ending

_PROGRESS_S, _SHORT_S = 5, 30
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "SSH_ASKPASS": "false", "SSH_ASKPASS_REQUIRE": "force"}
"""A step cannot read the terminal, so it would wait for ever."""
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
"""Set inside git's hooks, where they would turn our commands on the user's own repository."""


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


class Steps:
    def __init__(
        self, name: str, log: Path, variables: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self._name, self._log, self._say = name, log, say
        self._env = {**_NO_PROMPTS, **os.environ, **variables}
        for variable in _REPOSITORY_VARIABLES:
            self._env.pop(variable, None)
        self._step_start = 0
        log.write_bytes(b"")

    def ask(self, command: Sequence[str], folder: Path) -> tuple[int, str]:
        """The status and output of a short command that may fail."""
        try:
            with self._started(command, folder) as process:
                return process.wait(_SHORT_S), self._output()
        except (OSError, subprocess.TimeoutExpired):
            return 1, self._output()

    def run(self, command: Sequence[str], folder: Path, fix: str = "", quiet: bool = False) -> None:
        shown = without_credentials(shlex.join(command))
        if not quiet:
            self._say(f"running {shown}")
        try:
            with self._started(command, folder) as process:
                status = self._follow(process)
        except OSError as error:
            cause = f"cannot run {command[0]}: {error.strerror}"
            raise self.failure(cause, "install it, or correct the recipe") from None
        if status == 0:
            return
        from opforge.explain.summary import summarize_failure  # Only a failure pays for it.

        output = self._output()
        first = summarize_failure(output).splitlines()
        last = [line[:300] for line in output.strip().splitlines()[-3:] if line not in first]
        raise self.failure("\n".join([f"{shown} {ending(status)}", *first, *last]), fix)

    def failure(self, cause: str, fix: str = "") -> BuildError:
        return BuildError(
            f"cannot build {self._name}; nothing was installed",
            found=cause,
            fix=f"{fix or 'correct that and run this again'}; the whole log is {self._log}",
        )

    @contextlib.contextmanager
    def _started(self, command: Sequence[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
        with self._log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"$ {without_credentials(shlex.join(command))}\n"))
            self._step_start = log.tell()
            with started(command, cwd=folder, env=self._env, stdout=log, stderr=log) as process:
                yield process

    def _follow(self, process: subprocess.Popen[bytes]) -> int:
        since = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_PROGRESS_S)
            recent = self._output(since=self._log.stat().st_size - 1000)
            latest = next(reversed(recent.strip().splitlines()), "")
            minutes, seconds = divmod(int(time.monotonic() - since), 60)
            self._say(f"  {minutes}:{seconds:02} {latest[:100]}")

    def _output(self, since: int = 0) -> str:
        """What the latest step has written."""
        with self._log.open("rb") as log:
            log.seek(max(since, self._step_start))
            return without_credentials(os.fsdecode(log.read()))
