"""Where opforge keeps what it makes."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("OPFORGE_CACHE_DIR") or f"{caches}/opforge"
    return Path(os.path.expanduser(root)).absolute()


def is_plain(path: str | Path) -> bool:
    """Whether a path survives vendors' drivers and scripts, which hand it to a shell unquoted."""
    return re.fullmatch(r"[\w@+./-]+", str(path), re.ASCII) is not None


@contextlib.contextmanager
def scratch_folder(near: Path) -> Iterator[Path]:
    """An empty folder named scratch-*, with a plain path: inside `near`, if that has one."""
    parents = (os.path.realpath(each) for each in (str(near), tempfile.gettempdir(), "/tmp"))
    parent = next(filter(is_plain, parents))
    with tempfile.TemporaryDirectory("", "scratch-", parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def replace_file(path: Path, data: bytes) -> Path:
    """Write partial-* and rename it. Readers never see half a file, and mappings keep the old."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
