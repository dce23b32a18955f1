"""Writes compile_commands.json, from which clangd and other tools learn how a source is read."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opforge.build.builder import Builder
from opforge.build.kernel import KernelRequest
from opforge.build.project import Target
from opforge.errors import Error, Unavailable
from opforge.folders import replace_file
from opforge.project.model import Project

DATABASE = "compile_commands.json"


def write_compile_commands(project: Project, targets: Sequence[Target]) -> Path:
    """An entry for each source that has a toolchain here. Other builds' entries are kept."""
    path, builder = (project.home or project.root) / DATABASE, Builder()
    entries: dict[str, dict[str, Any]] = {}
    try:
        for target in targets:
            with contextlib.suppress(Unavailable):
                for entry in _entries(target, builder):
                    entries.setdefault(entry["file"], entry)  # gpu.cu serves several platforms.
        kept = [each for each in _read(path) if each["file"] not in entries]
        # CMake's users link this name to their build folder, whose file is not ours to change.
        text = json.dumps([*kept, *entries.values()], indent=2) + "\n"
        return replace_file(path, text.encode())
    except OSError as error:
        raise Error(f"cannot write {path}", found=str(error)) from None


def _entries(target: Target, builder: Builder) -> Iterator[dict[str, Any]]:
    request = KernelRequest(target.folder, target.platform, target.kernel)
    compiler, archs = builder.compiler(target.platform), target.archs()
    chosen = (() if isinstance(archs, str) else archs) or request.archs or compiler.default_archs
    header = replace_file(request.editor_header, request.header.encode())
    folders = [header.parent, *request.include_folders(request.dependencies())]
    flags = [*(f"-I{folder}" for folder in folders), *request.flags]
    for source in request.sources:
        command = target.platform.editor_command(request.toolchain(compiler), chosen, source, flags)
        yield {
            "directory": str(source.parent),
            "file": str(source),
            "arguments": [*command, "-c", str(source)],
        }


def _read(path: Path) -> list[Any]:
    """The entries whose files still exist. A damaged database is made anew."""
    try:
        entries = json.loads(path.read_bytes())
        return [each for each in entries if Path(each["directory"], each["file"]).is_file()]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return []
