"""Looks up a framework's private names, for its compat module."""

import functools
import importlib
import logging
from types import ModuleType
from typing import Any


class PrivateNames:
    def __init__(self, framework: ModuleType) -> None:
        self._framework = framework
        self.asked: list[str] = []
        self.missing: list[str] = []

    def __call__(self, path: str, public: Any = None, root: Any = None) -> Any:
        """What `path` names, in the framework's module or as "MODULE:NAME", or else `public`.

        The first that is missing is logged.
        """
        self.asked.append(path)
        module, _, names = path.rpartition(":")
        try:
            start = importlib.import_module(module) if module else root or self._framework
            return functools.reduce(getattr, names.split("."), start)
        except (ImportError, AttributeError):
            if not self.missing:
                logging.getLogger("opforge").warning(
                    "opforge: %s %s has no %s, so some calls take a slower path; a newer opforge "
                    "may know this version",
                    self._framework.__name__,
                    self._framework.__version__,
                    path,
                )
            self.missing.append(path)
            return public
