"""Acts when a framework is imported, without being the one to import it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` when this module, which has not been imported yet, is."""
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher) and finder.name == name:
            finder.actions.append(action)
            return
    sys.meta_path.insert(0, _Watcher(name, [action]))


def once_imported(name: str, action: Callable[[], object]) -> None:
    """The same, or now if it has been."""
    if name in sys.modules:
        action()
    else:
        after_import(name, action)


class _Watcher:
    def __init__(self, name: str, actions: list[Callable[[], object]]) -> None:
        self.name = name
        self.actions = actions
        self._asking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                while module.__name__ == self.name and self.actions:
                    self.actions.pop(0)()

            loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
