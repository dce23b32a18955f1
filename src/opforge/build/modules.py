"""Runs a project's Python files, afresh for each load and without writing beside them."""

import importlib.machinery
import importlib.util
import itertools
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType

from opforge.errors import Error

_serial = itertools.count()


class _SourceOnly(importlib.machinery.SourceFileLoader):
    """Skips bytecode, whose timestamp misses an edit made within the same second."""

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError


class Modules:
    """A private package rooted at a folder, in which relative imports work."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._name = f"_opforge_project_{next(_serial)}"
        self._lock = threading.RLock()

    def load(self, path: Path) -> ModuleType:
        with self._lock:
            name = f"{self._package(path.parent)}.{path.stem}"
            if name in sys.modules:
                return sys.modules[name]
            spec = importlib.util.spec_from_loader(name, _SourceOnly(name, str(path)))
            assert spec is not None and spec.loader is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException as error:
                del sys.modules[name]
                if isinstance(error, Exception):
                    raise Error(f"cannot load {_place(path, error)}", found=_say(error)) from error
                raise
            return module

    def _package(self, folder: Path) -> str:
        name = self._name
        if folder != self._root:
            name = f"{self._package(folder.parent)}.{folder.name.replace('.', '_')}"
        if name not in sys.modules:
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
