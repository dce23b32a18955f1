"""Finds out whether a file system forbids running what is on it."""

import os
from pathlib import Path


def noexec_mount(path: Path) -> Path | None:
    """The mount point, if the loader could map no library at this path, which need not exist."""
    real = Path(os.path.realpath(path))
    places = [place for place in (real, *real.parents) if os.path.exists(place)]
    if not os.statvfs(places[0]).f_flag & os.ST_NOEXEC:
        return None
    return next(filter(os.path.ismount, places))
