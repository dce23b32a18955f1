"""Presents a project's operators as the functions of a Python module."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from opforge.errors import Error, suggestion
from opforge.frameworks.imports import after_import
from opforge.project.model import LIBRARY_ROOT, Project, is_reserved, open_package, open_project
from opforge.runtime import registry
from opforge.runtime.selection import Choice

_operator_names: WeakKeyDictionary[ModuleType, frozenset[str]] = WeakKeyDictionary()


def load(project: str | os.PathLike[str]) -> Any:
    """Give a module of the PyTorch operators in the project at this path.

    Loading again picks up every edit made since. Kernels are built when they are first called.
    """
    opened = open_project(project)
    opened.modules.supersede()
    return present(opened, registry.enrol(opened))


def present(project: Project, operators: dict[str, registry.Operator]) -> ModuleType:
    module = ModuleType(project.package, f"The operators in {project.root}.")
    _Exports(module, operators)
    return module


def export(package: str) -> None:
    """Make a package's operators its attributes. Its __init__.py calls export(__name__)."""
    module = sys.modules[package]
    # An editable install may put the folder of its compiled extensions first in __path__.
    file = getattr(module, "__file__", None)
    root = (Path(file).parent if file else Path(next(iter(module.__path__)))).resolve()
    if root == LIBRARY_ROOT:
        _Exports(module, registry.library())
        return
    # A subpackage is part of its top package's project, whose settings and wheel it shares.
    top, *inner = package.split(".")
    operators = registry.enrol(open_package(top, root.parents[len(inner) - 1] if inner else root))
    inside = {name: op for name, op in operators.items() if root in op.folder.path.parents}
    _Exports(module, inside)


def which(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """Say what would run this call under the current policy, and why each other would not.

    Kernels are built and planned, but nothing is launched.
    """
    if (binding := getattr(operator, "_opforge_binding", None)) is None:
        raise Error(
            f"{operator!r} is not an opforge operator", fix="which(ops.rms_norm, x, weight)"
        )
    found: Choice = binding.which(*args, **kwargs)
    return found


def choice(operator: Callable[..., Any], *args: Any) -> str | None:
    """The implementation that would take this call, for a caller that can do without any."""
    try:
        return which(operator, *args).impl
    except Error as error:
        logging.getLogger("opforge").warning("going on without %s: %s", operator.__name__, error)
        return None


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Importing a folder or file that has an operator's name must not put it in its place."""
        inner = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        if not (inner and name in _operator_names.get(self, ())):
            super().__setattr__(name, value)


class _Exports:
    """Binds to PyTorch once it is imported or an operator is asked for, and never sooner.

    Dynamo really runs a module's __getattr__, so this also works in the middle of a compile.
    """

    def __init__(self, module: ModuleType, operators: dict[str, registry.Operator]) -> None:
        self._module = module
        # Python's own names stay Python's. Such a folder is refused wherever its op.py is read.
        operators = {name: op for name, op in operators.items() if not is_reserved(name)}
        self._operators = operators
        _operator_names[module] = frozenset(operators)
        self._lock = threading.RLock()
        for name in operators:  # From an earlier import, if the module is being reloaded.
            vars(module).pop(name, None)
        vars(module).update(__getattr__=self._find, __dir__=self._names)
        vars(module).setdefault("__all__", list(operators))
        module.__class__ = _Package
        if "torch" in sys.modules:
            self._bind_all()
        else:
            after_import("torch", self._bind_unless_importing)

    def _bind_unless_importing(self) -> None:
        """If our own adapter is what imports PyTorch, it is only half there."""
        adapter = f"{__package__}.torch."  # Of its modules, only ports imports no PyTorch.
        if {name for name in [*sys.modules] if name.startswith(adapter)} <= {f"{adapter}ports"}:
            self._bind_all()

    def _names(self) -> list[str]:
        return sorted({*vars(self._module), *self._operators})

    def _find(self, name: str) -> Any:
        if name not in self._operators:
            hint = suggestion(name, self._operators)
            raise AttributeError(f"{self._module.__name__} has no operator {name!r}; {hint}")
        if error := self._bind_all().get(name):
            raise error
        return vars(self._module)[name]

    def _bind_all(self) -> dict[str, Error]:
        """All, because a saved or cached graph finds operators in torch.ops without asking us."""
        errors = {}
        with self._lock:
            for name, operator in self._operators.items():
                try:
                    if name not in vars(self._module):
                        setattr(self._module, name, _bind(operator, self._module))
                except Error as error:
                    errors[name] = error
                except Exception as error:  # A framework's refusal must cost no other operator.
                    errors[name] = Error(f"cannot give {name} to PyTorch", found=repr(error))
                    errors[name].__cause__ = error
        return errors


def _bind(operator: registry.Operator, module: ModuleType) -> Any:
    try:
        from opforge.frameworks.torch.binding import Binding
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error(
            f"calling {operator.name} this way needs PyTorch, which is not installed",
            fix="pip install torch; or use load from opforge.jax, .numpy or .mindspore",
        ) from None
    return Binding(operator, module).function
