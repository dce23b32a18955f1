"""What the library offers an Ascend device."""

import ast

from opforge import platforms
from opforge.runtime.adapter import Device
from opforge.runtime.implementations import own_implementations
from support.library import LIBRARY

NPU = Device("torch", "npu", 0, platforms.get("ascend"), "dav-2201")


def offered(name):
    implementations = own_implementations(LIBRARY.operators[name])
    return [each for each in implementations if not each.why_not_on(NPU)]


def offered_triton():
    """(operator, implementation) for each that an NPU would be offered and that leads to Triton."""
    return [
        (name, each)
        for name, folder in LIBRARY.operators.items()
        for each in offered(name)
        if _imports_triton(folder.path / _file_of(each.id), set())
    ]


def _file_of(identifier):
    special = {"portable.triton": "portable.py", "reference.torch": "reference.py"}
    return special.get(identifier, f"{identifier.replace('.', '_')}.py")


def _imports_triton(path, seen):
    """Anywhere in the file, or in one of the library's that it imports."""
    if path in seen or not path.is_file():
        return False
    seen.add(path)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            files = [base, *(base / alias.name for alias in node.names)]
            if any(_imports_triton(file.with_suffix(".py"), seen) for file in files):
                return True
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or alias.name for alias in node.names]
            if any(name.partition(".")[0] == "triton" for name in names):
                return True
    return False
