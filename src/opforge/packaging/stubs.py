"""Writes the type stub from which mypy and editors learn a project's operators."""

import ast
import inspect
import math
from pathlib import Path

from opforge.contract import Contract
from opforge.contract.signature import NO_DEFAULT, Kind, Parameter
from opforge.errors import Error
from opforge.project.model import OperatorFolder, Project

STUB = "_operators.pyi"
IMPORT = "if TYPE_CHECKING:\n    from ._operators import *"
"""What a package's __init__.py needs. An __init__.pyi would hide the rest of that file."""

_HEAD = """\
# Generated from each op.py by `opforge stubs`. Edit those instead.
# fmt: off
# ruff: noqa
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
"""
_IN_SCOPE = {"Any", "Sequence", "Tensor", "torch", "bool", "float", "int", "list", "str", "tuple"}
_TYPES = {
    Kind.TENSORS: "Sequence[Tensor]",
    Kind.INTS: "Sequence[int]",
    Kind.FLOATS: "Sequence[float]",
    Kind.DTYPE: "torch.dtype",
}


def stub_text(project: Project) -> str:
    """An operator that has the name of one of the types is left out, since it would hide that."""
    names = sorted(project.operators.keys() - _IN_SCOPE)
    listed = "".join(f'    "{name}",\n' for name in names)
    functions = (_function(project.operators[name]) for name in names)
    return "\n".join([_HEAD, f"__all__ = [\n{listed}]\n", *functions])


def is_current(project: Project) -> bool:
    path = project.root / STUB
    return path.is_file() and path.read_bytes().replace(b"\r", b"") == stub_text(project).encode()


def write_stub(project: Project, package: Path) -> list[Path]:
    """With the marker that lets type checkers read an installed package."""
    text, stub, marker = stub_text(project), package / STUB, package / "py.typed"
    try:
        stub.write_bytes(text.encode())
        if project.home is None or marker.exists():  # The built-in library is inside opforge's.
            return [stub]
        marker.touch()
    except OSError as error:
        raise Error(f"cannot write {stub}", found=str(error)) from None
    return [stub, marker]


def _function(folder: OperatorFolder) -> str:
    contract, front = folder.contract, folder.path / "front.py"
    signature = _of_front(front, folder.name) if front.is_file() else _of_contract(contract)
    if not (text := inspect.getdoc(contract.function)):
        return f"def {folder.name}{signature}: ...\n"
    lines = text.replace("\\", "\\\\").replace('"', '\\"').splitlines()
    indented = "\n".join(f"    {line}".rstrip() for line in lines).lstrip()
    return f'def {folder.name}{signature}:\n    """{indented}"""\n'


def _of_contract(contract: Contract) -> str:
    parameters = contract.declaration(lambda each: f"{each.name}: {_type(each)}{_default(each)}")
    results = ["Tensor" + " | None" * (name in contract.optional) for name in contract.returned]
    result = f"tuple[{', '.join(results)}]" if results[1:] else "".join(results) or "None"
    return f"({parameters}) -> {result}"


def _type(parameter: Parameter) -> str:
    if parameter.seed:
        return "Tensor" + " | None" * parameter.drawn
    if parameter.kind not in _TYPES:
        return parameter.type_name
    return _TYPES[parameter.kind] + " | None" * parameter.optional


def _default(parameter: Parameter) -> str:
    if (default := parameter.default) is NO_DEFAULT:
        return ""
    finite = type(default) is float and math.isfinite(default)
    return (
        f" = {default!r}" if finite or type(default) in (bool, int, str, type(None)) else " = ..."
    )


def _of_front(path: Path, name: str) -> str:
    """Read and not run, since it imports PyTorch. A type that the stub does not import is Any."""
    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError) as error:
        raise Error(f"cannot read {path}", found=str(error)) from None
    found = [each for each in body if isinstance(each, ast.FunctionDef) and each.name == name]
    if not found or found[-1].decorator_list:
        return "(*args: Any, **kwargs: Any) -> Any"
    arguments = found[-1].args
    del (arguments.posonlyargs or arguments.args)[:1]  # The operator, which opforge passes.
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = _known(node.annotation)
    arguments.defaults = list(map(_literal, arguments.defaults))
    arguments.kw_defaults = [each and _literal(each) for each in arguments.kw_defaults]
    return f"({ast.unparse(arguments)}) -> {ast.unparse(_known(found[-1].returns))}"


def _known(annotation: ast.expr | None) -> ast.expr:
    for node in ast.walk(annotation) if annotation else ():
        quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if quoted or (isinstance(node, ast.Name) and node.id not in _IN_SCOPE):
            return ast.Name("Any")
    return annotation or ast.Name("Any")


def _literal(default: ast.expr) -> ast.expr:
    return default if isinstance(default, ast.Constant) else ast.Constant(...)
