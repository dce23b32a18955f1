"""Tells the user of work that takes a while, such as a build on first use."""

import logging

_log = logging.getLogger("opforge.build")
_log.addHandler(logging.lastResort or logging.NullHandler())  # Writes to sys.stderr.
_log.propagate = False


def say(line: str) -> None:
    """At the level of a warning, since the default level would hide anything lower."""
    _log.warning("opforge: %s", line)
