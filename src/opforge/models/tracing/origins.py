"""Whose code a function is, and how a library's decorators wrap it."""

import contextlib
import functools
import os
import sys
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any

import torch

from opforge.frameworks.torch import compat
from opforge.models.tracing.bytecode import global_chains
from opforge.models.tracing.graph import Unproved
from opforge.models.tracing.program import Program, attribute

_LIBRARIES = ("torch", "transformers", "kernels")


def comes_from(value: Any, *packages: str) -> bool:
    """A function is judged by its file, since functools.wraps copies its name and module."""
    if isinstance(value, FunctionType):
        files = (getattr(sys.modules.get(package), "__file__", None) for package in packages)
        folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
        return value.__code__.co_filename.startswith(folders)
    named = value if isinstance(value, type | BuiltinFunctionType) else type(value)
    return (named.__module__ or "").partition(".")[0] in packages


def is_unobserved(module: Any) -> bool:
    """Whether calling this module does nothing but what its class's forward computes."""
    return not (
        compat.has_hooks(module) or type(module).__call__ is not torch.nn.Module.__call__
    ) and ("forward" not in module.__dict__ or has_our_forward(module))


def has_our_forward(module: Any) -> bool:
    """Whether its instance has our forward for it, which computes what its class's does."""
    forward = module.forward
    return (
        isinstance(forward, functools.partial)
        and hasattr(forward.func, "opforge_forward")
        and len(forward.args) == 2
        and forward.args[1] is module
        and not forward.keywords
    )


def closed_over(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been given a value.
            values[name] = cell.cell_contents
    return values


def _inner(function: FunctionType) -> FunctionType | None:
    inner = getattr(function, "__wrapped__", None)
    if isinstance(inner, FunctionType) and comes_from(function, *_LIBRARIES):
        return inner if any(each is inner for each in closed_over(function).values()) else None
    return None


def undecorated(function: FunctionType) -> FunctionType:
    """The function inside the decorators of PyTorch and transformers."""
    inner = _inner(function)
    return undecorated(inner) if inner else function


def redecorated(function: FunctionType, core: Any) -> Any:
    """A copy of those decorators round another function, so that they still run as they are."""
    if (inner := _inner(function)) is None:
        return core
    names = {name for name, value in closed_over(function).items() if value is inner}
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = tuple(CellType(redecorated(inner, core)) if n in names else cell for n, cell in pairs)
    return copy_of(function, cells)


def copy_of(function: FunctionType, cells: Any) -> FunctionType:
    scope = function.__globals__
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def swappable_function(value: Any) -> FunctionType | None:
    """The plain function inside what the kernels package makes of one that it may swap."""
    forward = getattr(type(value), "forward", None)
    if not (hasattr(type(value), "kernel_layer_name") and comes_from(forward, "kernels")):
        return None
    assert isinstance(forward, FunctionType)
    inner = closed_over(forward).get("func")
    return inner if isinstance(inner, FunctionType) else None


def require_unpatched(program: Program, function: Any, depth: int = 2) -> None:
    """Guard that a function of transformers or PyTorch, and all that it names, is their own."""
    if not comes_from(function, *_LIBRARIES, "builtins", "math"):
        name = getattr(getattr(function, "__code__", None), "co_name", type(function).__name__)
        raise Unproved(f"runs {name}, which is not transformers' own")
    if not (depth and isinstance(function, FunctionType) and comes_from(function, "transformers")):
        return
    function = undecorated(function)
    program.pin(f"{program.name(function)}.__code__", function.__code__)
    for name, *attributes in global_chains(function.__code__):
        if name not in function.__globals__:
            continue
        path, value = program.global_of(function, name)
        while attributes and isinstance(value, type(sys)) and hasattr(value, attributes[0]):
            program.pin(path, value)
            path = attribute(program.name(value), attributes[0])
            value = getattr(value, attributes.pop(0))
        if callable(value):
            program.pin(path, value)
            require_unpatched(program, value, depth - 1)
