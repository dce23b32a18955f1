"""The build cache: a folder for each recipe, holding a library and the record that vouches for it.

Readers take no lock. A library is named by its digest and renamed into place before the record
that points to it, so a killed or racing builder never leaves a half-made entry in use.
"""

import contextlib
import errno
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from opforge.build import inputs
from opforge.errors import BuildError
from opforge.folders import cache_root

_KEEP_REPLACED_S = 3600
"""Another process may be about to load a library that has just been replaced."""


def unusable_cache(reason: str, full: bool) -> BuildError:
    return BuildError(
        f"the build cache at {cache_root()} is {'full' if full else 'not writable'}",
        found=reason,
        fix=("free some space, or set" if full else "set") + " OPFORGE_CACHE_DIR to another folder",
    )


class Slot:
    def __init__(
        self, name: str, platform: str, key: str, library_links: Mapping[str, Path]
    ) -> None:
        self._name = name
        self._library_links = library_links
        self.path = cache_root() / "kernels" / f"{name}-{platform}-{key}"
        self.log = self.path / "build.log"
        self._record = self.path / "record.json"

    def library(self) -> Path | None:
        """The library, if it is whole and nothing that went into it has changed."""
        try:
            record = json.loads(self._record.read_bytes())
            library = self._library_path(record["digest"])
            fresh = all(inputs.unchanged(*entry) for entry in record["inputs"].items())
            linked = all((self.path / link).is_symlink() for link in self._library_links)
            if fresh and linked and inputs.digest(library) == record["digest"]:
                return library
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass  # A missing or damaged record means a rebuild.
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The kernel drops the lock when its holder dies."""
        from filelock import FileLock  # Costs more to import than checking a cached build does.

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / "lock"):
                self._sweep()
                yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise unusable_cache(str(error), full) from None

    def publish(self, built: Path, stamps: Mapping[str, inputs.Stamp] | None) -> Path:
        """Keep a library. Without stamps it serves this once, and is not vouched for."""
        digest = inputs.digest(built)
        library = self._library_path(digest)
        for name, folder in self._library_links.items():
            if not (self.path / name).is_symlink():
                (self.path / name).symlink_to(folder)
        self._replace(library, built.read_bytes())
        if stamps is not None:
            self._replace(self._record, json.dumps({"digest": digest, "inputs": stamps}).encode())
        return library

    def _library_path(self, digest: str) -> Path:
        # New code needs a new name: the loader reuses whatever it already has under an old one.
        return self.path / f"{self._name}-{digest[:16]}.so"

    def _replace(self, path: Path, data: bytes) -> None:
        partial = self.path / f"partial-{os.getpid()}"
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Remove what killed builders left, and libraries that were replaced some time ago."""
        for scratch in self.path.glob("scratch-*"):
            shutil.rmtree(scratch, ignore_errors=True)
        for partial in self.path.glob("partial-*"):
            partial.unlink()
        libraries = sorted((path.stat().st_mtime, path) for path in self.path.glob("*.so"))
        for (_, library), (replaced_at, _) in itertools.pairwise(libraries):
            if replaced_at < time.time() - _KEEP_REPLACED_S:
                library.unlink()
