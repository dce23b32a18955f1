"""The build cache.

A bucket holds every build of one kernel or plugin, and can be found with no compiler. It has a slot
for each toolchain and set of architectures, with a library and a record of that one's inputs.
Each source of a library that has several gets a bucket too, which holds object files.

Readers take no lock. A library is named by its digest and renamed into place before the record
that points to it, so a killed or racing builder never leaves a half-made entry in use.
"""

import contextlib
import errno
import itertools
import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opforge.build.inputs import Inputs
from opforge.digests import file_digest, key_of
from opforge.errors import BuildError
from opforge.folders import cache_root, replace_file

_FORMAT = 2
_KEEP_REPLACED_S = 3600
"""Another process may be about to load a library that has just been replaced."""
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def unusable_cache(reason: str, full: bool) -> BuildError:
    return BuildError(
        f"the build cache at {cache_root()} is {'full' if full else 'not writable'}",
        found=reason,
        fix=("free some space, or set" if full else "set") + " OPFORGE_CACHE_DIR to another folder",
    )


@dataclass(frozen=True)
class Entry:
    library: Path
    digest: str
    archs: tuple[str, ...]
    variables: Mapping[str, str]
    """Those that the tools obeyed. With `archs`, they tell builds apart without a compiler."""
    inputs: Inputs
    links: Sequence[str]
    """Beside the library, whose run path names them."""

    def fault(self, has_compiler: bool = True) -> str | None:
        """Why the library cannot be used. None if it is whole and fresh."""
        with contextlib.suppress(*_DAMAGE):
            if path := self.inputs.change(has_compiler):
                return f"{path} has changed since it was built"
            linked = all(self.library.with_name(link).is_symlink() for link in self.links)
            if linked and file_digest(self.library) == self.digest:
                return None
        return f"{self.library} is damaged"


class Slot:
    def __init__(self, name: str, suffix: str, path: Path, generated: Mapping[str, str]) -> None:
        self._name, self._suffix, self._generated = name, suffix, generated
        self.path = path
        self.log = path / "build.log"
        self._record = path / "record.json"

    def entry(self) -> Entry | None:
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] != _FORMAT:
                return None
            return Entry(
                library=self._library_path(record["digest"]),
                digest=record["digest"],
                archs=tuple(record["archs"]),
                variables=record["variables"],
                inputs=Inputs.parse(record["inputs"]),
                links=record["links"],
            )
        except _DAMAGE:
            return None  # A missing or damaged record means a rebuild.

    def library(self) -> Path | None:
        """The library, if it is whole and nothing that went into it has changed."""
        if (entry := self.entry()) is None or entry.fault():
            return None
        read = entry.inputs.generated
        same = all(
            read[name] == key_of(self._generated[name]) for name in self._generated.keys() & read
        )
        return entry.library if same else None

    def fill(self, build: Callable[[], Path]) -> tuple[Path, bool]:
        """The library, and whether it took `build`: another process may have got here first."""
        from filelock import FileLock  # Costs more to import than checking a cached build does.

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / "lock"):  # The kernel drops the lock when its holder dies.
                self._sweep()
                library = self.library()
                return (library, False) if library else (build(), True)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise unusable_cache(str(error), full) from None

    def publish(
        self,
        built: Path,
        archs: Sequence[str],
        variables: Mapping[str, str],
        read: Inputs | None,
        links: Mapping[str, Path],
    ) -> Path:
        """Store a library. Without its inputs no record is written, so it is used only once."""
        digest = file_digest(built)
        library = self._library_path(digest)
        for name, folder in links.items():
            if not (self.path / name).is_symlink():
                (self.path / name).symlink_to(folder)
        replace_file(library, built.read_bytes())
        if read is not None:
            record = {
                "format": _FORMAT,
                "digest": digest,
                "archs": archs,
                "variables": variables,
                "links": list(links),
                "inputs": vars(read),
            }
            replace_file(self._record, json.dumps(record).encode())
        return library

    def _library_path(self, digest: str) -> Path:
        # New code needs a new name: the loader reuses whatever it already has under an old one.
        return self.path / f"{self._name}-{digest[:16]}{self._suffix}"

    def _sweep(self) -> None:
        """Remove what killed builders left, and libraries that were replaced some time ago."""
        for scratch in self.path.glob("scratch-*"):
            shutil.rmtree(scratch, ignore_errors=True)
        for partial in self.path.glob("partial-*"):
            partial.unlink()
        libraries = sorted((p.stat().st_mtime, p) for p in self.path.glob(f"*{self._suffix}"))
        for (_, library), (replaced_at, _) in itertools.pairwise(libraries):
            if replaced_at < time.time() - _KEEP_REPLACED_S:
                library.unlink()


class Bucket:
    def __init__(self, name: str, target: str, key: str, objects: bool = False) -> None:
        self._name = name[:100]  # Leaves room in a file's name.
        kind, self._suffix = ("objects", ".o") if objects else ("kernels", ".so")
        self.path = cache_root() / kind / f"{self._name}-{target[:100]}-{key}"

    def slot(self, key: str, generated: Mapping[str, str] = {}) -> Slot:
        """`generated` holds files that the keys leave out, which count only if they are read."""
        return Slot(self._name, self._suffix, self.path / key, generated)

    def entries(self, variables: Mapping[str, str]) -> list[Entry]:
        """Fresh or not. Those built with these variables come first, then the newest."""
        try:
            slots = [(each.stat().st_mtime_ns, each.name) for each in self.path.iterdir()]
        except OSError:
            return []
        entries = filter(None, (self.slot(key).entry() for _, key in sorted(slots, reverse=True)))
        return sorted(entries, key=lambda entry: entry.variables != variables)
