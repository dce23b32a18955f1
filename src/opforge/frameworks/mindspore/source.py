"""Makes functions that MindSpore can compile. It reads their source, so that must be findable."""

import functools
import hashlib
import linecache
import textwrap
from collections.abc import Mapping
from typing import Any


def make_function(name: str, parameters: str, body: list[str], closure: Mapping[str, Any]) -> Any:
    lines = textwrap.indent("\n".join(body), " " * 8)
    head = f"def _opforge_make({', '.join(closure)}):\n    def {name}({parameters}):"
    return _maker(f"{head}\n{lines}\n    return {name}\n")(**closure)


@functools.cache
def _maker(source: str) -> Any:
    file = f"<opforge {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return namespace["_opforge_make"]
