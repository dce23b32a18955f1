"""Loads the packages that add implementations to other packages' operators."""

import logging
import os
import threading
from typing import TYPE_CHECKING

from opforge.platforms.installed import entry_points
from opforge.runtime import registry

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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


def _declared() -> list["EntryPoint"]:
    """The environment's come last, and so rank first."""
    plugins = list(entry_points(GROUP))
    if setting := "".join(os.environ.get("OPFORGE_PLUGINS", "").split()).strip("\"'"):
        from importlib.metadata import EntryPoint

        plugins += [EntryPoint(text, text, GROUP) for text in setting.split(",") if text]
    return list({plugin.value: plugin for plugin in plugins}.values())


def _load(plugin: "EntryPoint") -> str | None:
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
