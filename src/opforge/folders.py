"""Where opforge keeps what it makes."""

import os
from pathlib import Path


def cache_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("OPFORGE_CACHE_DIR") or f"{caches}/opforge"
    return Path(os.path.expanduser(root)).absolute()
