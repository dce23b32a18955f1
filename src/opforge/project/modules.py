"""Runs a project's Python files, afresh for each load and without writing beside them."""

import hashlib
import importlib.machinery
import importlib.util
import itertools
import sys
import threading
import traceback
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from opforge.contract.signature import annotation_advice
from opforge.errors import Error

_PREFIX = "_opforge_project_"
_serial = itertools.count()
_latest: dict[Path, "Modules"] = {}
_retired: WeakValueDictionary[str, ModuleType] = WeakValueDictionary()


class _SourceOnly(importlib.machinery.SourceFileLoader):
    """Skips bytecode, whose timestamp misses an edit made within the same second."""

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError


class _Restorer:
    """Puts a retired module back in sys.modules, without running it again."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


class _Finder:
    """Gives the same loader to what a project's files import from one another."""

    @staticmethod
    def find_spec(
        name: str, path: Any, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        if module := _retired.get(name):
            return importlib.machinery.ModuleSpec(name, _Restorer(module))  # type: ignore[arg-type]
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _SourceOnly(name, spec.origin)
        return spec


class Modules:
    """A private package rooted at a folder, in which relative imports work."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._name = f"{_PREFIX}{next(_serial)}"
        self._lock = threading.RLock()
        self._kept: dict[str, ModuleType] = {}
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    @cached_property
    def digest(self) -> str:
        """Of every Python file in the package."""
        sources = [path.read_bytes() for path in sorted(self._root.rglob("*.py")) if path.is_file()]
        return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]

    def load(self, path: Path) -> ModuleType:
        with self._lock:
            name = f"{self._package(path.parent)}.{path.stem}"
            if known := sys.modules.get(name) or self._kept.get(name):
                return known
            spec = importlib.util.spec_from_loader(name, _SourceOnly(name, str(path)))
            assert spec is not None and spec.loader is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException as error:
                del sys.modules[name]
                if isinstance(error, Exception):
                    raise Error(
                        f"cannot load {_place(path, error)}",
                        found=_say(error),
                        fix=annotation_advice(error),
                    ) from error
                raise
            return module

    def supersede(self) -> None:
        """Take the folder's previous load out of sys.modules, or each load would add to that.

        Its modules still work, and return if they are imported.
        """
        earlier, _latest[self._root] = _latest.get(self._root), self
        if earlier is not None:
            earlier._retire()

    def _retire(self) -> None:
        with self._lock:
            for name in sys.modules.copy():
                if name.partition(".")[0] == self._name:
                    _retired[name] = self._kept[name] = sys.modules.pop(name)

    def _package(self, folder: Path) -> str:
        name = self._name
        if folder != self._root:
            name = f"{self._package(folder.parent)}.{folder.name.replace('.', '_')}"
        if name in self._kept:
            sys.modules[name] = self._kept[name]
        elif name not in sys.modules:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            sys.modules[name] = importlib.util.module_from_spec(spec)
        return name


def _place(path: Path, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{path}:{lines[-1]}" if lines else str(path)


def _say(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
