"""Loads the packages that add implementations to other packages' operators."""

import logging
import os
import threading
from importlib.metadata import EntryPoint, entry_points

from opforge.runtime import registry

GROUP = "opforge.plugins"

_log = logging.getLogger("opforge")
_lock = threading.RLock()
_errors: dict[str, str | None] = {}
_started = _finished = False


def load_plugins() -> dict[str, str | None]:
    """Load each plugin, once. Gives every plugin's name with its error, if it had one."""
    global _started, _finished
    if not _finished:
        with _lock:
            if not _started:  # A plugin may call an operator while it loads.
                _started = True
                for plugin in _declared():
                    _errors[plugin.name] = _load(plugin)
                _finished = True
    return _errors


def _declared() -> list[EntryPoint]:
    """The environment's come last, and so rank first."""
    installed = sorted(entry_points(group=GROUP), key=lambda plugin: plugin.name)
    named = ("".join(text.split()) for text in os.environ.get("OPFORGE_PLUGINS", "").split(","))
    plugins = (*installed, *(EntryPoint(text, text, GROUP) for text in named if text))
    return list({plugin.value: plugin for plugin in plugins}.values())


def _load(plugin: EntryPoint) -> str | None:
    before = len(registry.additions)
    try:
        if callable(loaded := plugin.load()):
            loaded()
    except (Exception, SystemExit) as error:
        del registry.additions[before:]  # Half a plugin is worse than none.
        reason = f"{type(error).__name__}: {error}"
        _log.warning("opforge: the plugin %s did not load: %s", plugin.name, reason)
        return reason
    return None
