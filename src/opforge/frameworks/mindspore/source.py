"""Makes functions that MindSpore can compile. It reads their source, so that must be findable."""

import atexit
import contextlib
import functools
import hashlib
import linecache
import os
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mindspore

GLOBALS = {"_opforge_mindspore": mindspore}
"""For a dtype as a default, whose name the compiler looks up in the function's module."""


def make_function(name: str, parameters: str, body: list[str], closure: Mapping[str, Any]) -> Any:
    lines = textwrap.indent("\n".join(body), " " * 8)
    head = f"def _opforge_make({', '.join(closure)}):\n    def {name}({parameters}):"
    return _maker(name, f"{head}\n{lines}\n    return {name}\n")(**closure)


@functools.cache
def _maker(name: str, source: str) -> Any:
    file = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    # Python's line cache is enough to compile. Without a real file too, MindSpore logs errors.
    with contextlib.suppress(OSError):
        file = os.path.join(_folder().name, file)
        Path(file).write_text(source, encoding="utf-8")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": __name__, **GLOBALS}
    exec(compile(source, file, "exec"), namespace)
    return namespace["_opforge_make"]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="opforge-mindspore-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder
