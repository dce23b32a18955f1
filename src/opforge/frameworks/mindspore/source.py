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
from types import CodeType, ModuleType
from typing import Any


def make_function(name: str, parameters: str, body: list[str], closure: Mapping[str, Any]) -> Any:
    lines = textwrap.indent("\n".join(body), " " * 8)
    head = f"def _opforge_make({', '.join(closure)}):\n    def {name}({parameters}):"
    return _maker(name, f"{head}\n{lines}\n    return {name}\n")(**closure)


def add_function(module: ModuleType, name: str, source: str) -> Any:
    """Define a function of a module that has no file of its own.

    amp's rewrite copies its source into the network's, with only the imports that stand above it.
    It does so only for a module whose file is outside site-packages.
    """
    code = _compiled(name, source)
    module.__file__ = code.co_filename
    exec(code, vars(module))
    return vars(module)[name]


@functools.cache
def _maker(name: str, source: str) -> Any:
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(_compiled(name, source), namespace)
    return namespace["_opforge_make"]


def _compiled(name: str, source: str) -> CodeType:
    file = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    # Python's line cache is enough to compile. Without a real file too, MindSpore logs errors.
    with contextlib.suppress(OSError):
        file = os.path.join(_folder().name, file)
        Path(file).write_text(source, encoding="utf-8")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec")


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="opforge-mindspore-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder
