"""The folder that one library is built in, and the commands that run there.

Commands reach users' folders through links with plain names. Vendor drivers hand paths to a shell,
so this is what keeps `$`, `:` and spaces harmless. It also keeps absolute paths out of the library,
and lets ccache share work between checkouts.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from opforge.platforms import process
from opforge.platforms.tools import ending


class StepFailed(Exception):
    """Its text is what the failing command printed."""


class Scratch:
    def __init__(self, folder: Path, links: Mapping[str, Path], log: list[str]) -> None:
        self.folder = folder
        self.links = links
        self._log = log
        # ccache's direct mode would miss a new header that shadows an old one.
        self.variables = {"LC_ALL": "C", "CCACHE_NODIRECT": "1", "TMPDIR": str(folder)}
        for name, target in links.items():
            (folder / name).symlink_to(target)
        start = rf"(?:{re.escape(str(folder))}/|(?<![\w/.])(?:\.\.?/)*)"
        self._linked = re.compile(rf"{start}({'|'.join(links)})(?=/)")

    def now_ns(self) -> int:
        """The time, by the clock that stamps files."""
        (clock := self.folder / "clock").touch()
        return clock.stat().st_ctime_ns

    def ask(self, command: Sequence[str], **variables: str) -> tuple[int, str]:
        """The status and output of a command that may fail."""
        try:
            return process.captured(command, self.folder, os.environ | self.variables | variables)
        except OSError as error:
            return 1, f"error: cannot run {command[0]}: {error.strerror}"

    def run(self, command: Sequence[str]) -> str:
        """The command's output, which is also logged. Raises StepFailed."""
        status, output = self.ask(command)
        if status != 0 and "ccache: error" in output:  # Its own cache is unusable.
            status, output = self.ask(command, CCACHE_DISABLE="1")
        self._log.append(f"$ {shlex.join(command)}\n{self.with_real_paths(output)}")
        if status != 0:
            # A traced link lists its inputs first.
            said = [line for line in output.splitlines(True) if not self._is_file(line.rstrip())]
            shown = self.with_real_paths("".join(said))
            raise StepFailed(shown or f"{command[0]} {ending(status)}\n")
        return output

    def outside(self, path: str) -> str | None:
        """Where a path that a command used is once the folder has gone. None if it goes too."""
        path = path.removeprefix(f"{self.folder}/")
        if path.startswith("/"):
            return None if path == str(self.folder) else path
        link, slash, rest = re.sub(r"^(\.\.?/)+", "", path).partition("/")
        return f"{self.links[link]}{slash}{rest}" if link in self.links else None

    def with_real_paths(self, output: str) -> str:
        return self._linked.sub(lambda match: str(self.links[match[1]]), output)

    def _is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.folder, path))
