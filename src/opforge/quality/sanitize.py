"""Runs verify's worker under AddressSanitizer or the vendor's memory checker.

Guard bands show only a stray write that lands in them. A sanitizer also shows a stray read, an
overflow of the stack or of shared memory, and the line that did it.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from opforge import platforms
from opforge.build import modes
from opforge.errors import Error, Unavailable
from opforge.folders import scratch_folder
from opforge.platforms import Platform
from opforge.platforms.base import Sanitizer
from opforge.project.model import open_project
from opforge.quality.results import Request

_HANDOVER = "_OPFORGE_SANITIZED"
_OWN_ALLOCATIONS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
"""In PyTorch's pool the end of one tensor is the start of another, and no access is invalid."""
_END_OF_FINDING = re.compile(r"^(allocated by|freed by|Shadow bytes|SUMMARY|Error: process)")
_FRAME = re.compile(r" *#(\d+) 0x\w+ +(?:in )?(.*?) ?(/.*:\d+|\S*)")
_SHOWN_LINES, _SHOWN_FRAMES = 20, 4


@dataclasses.dataclass(frozen=True)
class Sanitized:
    """How to start a worker, and what its sanitizer then says."""

    platform: Platform
    sanitizer: Sanitizer
    folder: Path

    def command(self, worker: list[str]) -> list[str]:
        return [*map(self._with_log, self.sanitizer.launcher), *worker]

    def environment(self) -> dict[str, str]:
        added = {
            name: ":".join(filter(None, (self._with_log(value), os.environ.get(name))))
            for name, value in self.sanitizer.variables.items()
        }
        before = {name: os.environ.get(name) for name in added}
        handover = {_HANDOVER: json.dumps([self.platform.name, before])}
        return {**os.environ, **_OWN_ALLOCATIONS, **added, **handover}

    def finding(self) -> str:
        """The first that the last worker's sanitizer reported, with its innermost frames."""
        lines: list[str] = []
        for log in self.folder.iterdir():
            for line in log.read_text(errors="replace").splitlines():
                text = re.sub(r"^=+(\d+==| )?", "", line).rstrip()
                if _END_OF_FINDING.search(text) and lines:
                    break
                if frame := _FRAME.fullmatch(text):  # A template's name would bury its place.
                    text = f"  at {frame[3]}, in {frame[2][:60]}" * (int(frame[1]) < _SHOWN_FRAMES)
                if text and text != "COMPUTE-SANITIZER":
                    lines.append(text)
            log.unlink()
        return "".join(f"\n      {line}" for line in lines[:_SHOWN_LINES])

    def _with_log(self, text: str) -> str:
        return text.replace("{log}", str(self.folder / "log"))


@contextlib.contextmanager
def sanitized(request: Request) -> Iterator[tuple[Request, Sanitized]]:
    """The request with its device named, since that decides how the worker must be started."""
    platform, sanitizer = _find(request.device)
    if not (sanitizer.launcher or (project := open_project(request.project)).compiles):
        raise Error(
            f"{project.package} came from a wheel, and a sanitizer must rebuild its kernels",
            fix="run this in the project's source folder",
        )
    request = dataclasses.replace(request, device=request.device or platform.torch_device)
    with scratch_folder(Path(os.environ.get("TMPDIR", "/tmp"))) as folder:
        yield request, Sanitized(platform, sanitizer, folder)


def take_over() -> None:
    """In a worker. Its compilers get the environment as it was, and its tensors no padding."""
    if handover := os.environ.pop(_HANDOVER, None):
        modes.sanitized, before = json.loads(handover)
        for name, value in before.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value
        from opforge.quality import memory

        memory.GUARD_BYTES = 0


def _find(device: str | None) -> tuple[Platform, Sanitizer]:
    known = platforms.known().values()
    if device is None:
        candidates = [each for each in known if each.device_archs()] or [platforms.get("cpu")]
    else:
        kind = device.strip().lower().partition(":")[0]
        candidates = [each for each in known if each.torch_device == kind]
    reasons = []
    for platform in candidates:
        try:
            return platform, platform.sanitizer(platform.toolchain())
        except Unavailable as reason:
            reasons.append(str(reason))
    raise Error(
        f"cannot run a sanitizer on {device or candidates[0].name}",
        found=next(iter(reasons), "no platform has that device"),
        fix="install it, or leave out --sanitize",
    )
