"""The headers of one release, in a wheel or a folder. A wheel is never unpacked."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from opforge.diagnose.abi.model import Header
from opforge.diagnose.abi.parse import parse
from opforge.diagnose.abi.source import Include, decode, preprocess
from opforge.errors import Error

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
MAX_FILE_BYTES = 32 << 20
MAX_TOTAL_BYTES = 1 << 30
MAX_COMPRESSION = 200
"""Of a header over 1 MiB. Real ones shrink about tenfold, and a zip bomb a thousandfold."""

MAX_WORKERS = 4

_FILES_PER_WORKER = 150
_VERSIONED_FOLDER = re.compile(r"^[^/]+\.data/(?:purelib/|platlib/)?")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class Release:
    """Headers are named by their path inside it."""

    def __init__(self, path: Path, archive: zipfile.ZipFile | None) -> None:
        self.path = path
        self._archive = archive
        self.parsed: dict[str, Header] = {}
        self._included: dict[str, list[str]] = {}
        self.entries: dict[str, zipfile.ZipInfo | Path] = {}
        if archive is None:
            files = walk(path, HEADER_SUFFIXES)
            self.entries.update((file.relative_to(path).as_posix(), file) for file in files)
        else:
            self.entries.update(self._members(archive))
        if not self.entries:
            raise Error(f"{path} has no C or C++ header", needs="a wheel or folder with .h files")

    def read(self, name: str) -> bytes:
        entry = self.entries[name]
        if isinstance(entry, Path):
            return read_file(entry)
        assert self._archive is not None
        try:
            with self._archive.open(entry) as member:
                # A size bounds what is inflated, whatever the data really holds.
                return member.read(entry.file_size + 1)
        except _ZIP_ERRORS as error:
            raise _damaged(self.path, f"{name}: {error}") from None

    @functools.cached_property
    def checksums(self) -> dict[str, tuple[int, int]]:
        """Size and CRC-32, which a wheel lists without anything being read."""
        return {
            name: (len(data := read_file(entry)), zlib.crc32(data))
            if isinstance(entry, Path)
            else (entry.file_size, entry.CRC)
            for name, entry in self.entries.items()
        }

    def header(self, name: str) -> Header:
        if name not in self.parsed:
            self.parsed[name] = parse(name, self.read(name))
        return self.parsed[name]

    def find(self, include: Include, includer: str = "") -> list[str]:
        """What an #include could mean, the likeliest first. Any folder may be a root."""
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(includer), include.path))
        if includer and include.quoted and beside in self.entries:
            return [beside]
        ending = "/" + posixpath.normpath(include.path)
        namesakes = self._by_base_name.get(posixpath.basename(ending), ())
        found = [name for name in namesakes if f"/{name}".endswith(ending)]
        if "/" not in include.path and not (include.quoted and len(found) == 1):
            # <string.h> is not c10/util/string.h.
            found = [n for n in found if n == include.path or f"/{n}".endswith(f"/include{ending}")]
        return sorted(
            found, key=lambda n: (-shared_start(n.split("/"), includer.split("/")), len(n))
        )

    def included_by(self, name: str) -> list[str]:
        if name not in self._included:
            try:
                includes = preprocess(decode(self.read(name))).includes
            except RecursionError:
                includes = []
            self._included[name] = [n for i in includes for n in self.find(i, name)[:1]]
        return self._included[name]

    def reach(self, names: Iterable[str]) -> set[str]:
        """These headers, and all that they include."""
        seen, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += self.included_by(name)
        return seen

    @functools.cached_property
    def _by_base_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.entries:
            names[posixpath.basename(name)].append(name)
        return names

    def _members(self, archive: zipfile.ZipFile) -> Iterator[tuple[str, zipfile.ZipInfo]]:
        total = 0
        for member in archive.infolist():
            name, size = member.filename.replace("\\", "/"), member.file_size
            if not name.endswith(HEADER_SUFFIXES) or name.startswith("__MACOSX/"):
                continue
            total += size
            bomb = size > max(1 << 20, MAX_COMPRESSION * member.compress_size)
            if bomb or size > MAX_FILE_BYTES or total > MAX_TOTAL_BYTES:
                raise Error(
                    f"{self.path} unpacks to more than real headers do",
                    needs=f"at most {MAX_FILE_BYTES >> 20} MiB a header, compressed at most "
                    f"{MAX_COMPRESSION}-fold, and {MAX_TOTAL_BYTES >> 20} MiB in all",
                    found=f"{name}: {size} bytes from {member.compress_size}",
                )
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Error(
                    f"{self.path} compresses {name} in a way that wheels do not",
                    fix="unpack it, and name the folder",
                )
            yield _VERSIONED_FOLDER.sub("", name), member


@contextlib.contextmanager
def open_releases(old: Path, new: Path) -> Iterator[tuple[Release, Release]]:
    with contextlib.ExitStack() as stack:
        before, after = (
            Release(path, None if path.is_dir() else stack.enter_context(_open_archive(path)))
            for path in (old, new)
        )
        _align(before, after)
        _align(after, before)
        yield before, after


def parse_ahead(headers: Iterable[tuple[Release, str]]) -> None:
    """Parses many headers at once, on several cores where that pays."""
    # By file name, so that what two versions of a header share is still in the parser's cache.
    wanted = sorted(
        ((release, name) for release, name in headers if name not in release.parsed),
        key=lambda pair: pair[1].split("/")[::-1],
    )
    names = [name for _, name in wanted]
    contents = [release.read(name) for release, name in wanted]
    workers = min(len(os.sched_getaffinity(0)), MAX_WORKERS, len(wanted) // _FILES_PER_WORKER)
    with contextlib.ExitStack() as stack:
        results: Iterator[Header] = map(parse, names, contents)
        if workers > 1:
            with contextlib.suppress(OSError, NotImplementedError):  # Such as without /dev/shm.
                pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
                results = stack.enter_context(pool).map(parse, names, contents, chunksize=32)
        for (release, name), header in zip(wanted, results, strict=True):
            release.parsed[name] = header


def walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Regular files, in order. Links are followed, except back into a folder above them."""

    def visit(current: str, above: tuple[str, ...]) -> Iterator[Path]:
        if (real := os.path.realpath(current)) in above:
            return
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            raise Error(f"cannot read {current}: {error.strerror}") from None
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if os.path.isdir(entry):
                yield from visit(entry.path, (*above, real))
            elif entry.name.endswith(suffixes) and os.path.isfile(entry):
                yield Path(entry.path)

    return visit(str(folder), ())


def shared_start(first: list[str], second: list[str]) -> int:
    """How many leading parts two paths have in common."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Error(f"{path} is too large", needs=f"at most {MAX_FILE_BYTES >> 20} MiB a file")
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _open_archive(path: Path) -> zipfile.ZipFile:
    if not path.is_file():
        problem = "is neither a file nor a folder" if path.exists() else "does not exist"
        raise Error(f"{path} {problem}", needs="a wheel, or a folder of headers")
    try:
        return zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        if path.suffix in (".whl", ".zip"):
            raise _damaged(path, str(error)) from None
        raise Error(
            f"{path} is not a wheel",
            needs="a wheel, or a folder of headers",
            fix="put it, or what it unpacks to, in a folder",
        ) from None


def _damaged(path: Path, reason: str) -> Error:
    return Error(f"{path} is damaged or cut short", found=reason, fix="download it again")


def _align(release: Release, other: Release) -> None:
    """Lets site-packages/torch, or its include folder, be compared with a whole wheel."""
    if not release.path.is_dir():
        return
    parts = Path(os.path.abspath(release.path)).parts[1:]
    prefixes = ["".join(f"{part}/" for part in parts[len(parts) - count :]) for count in range(4)]
    best = max(prefixes, key=lambda p: sum(p + name in other.entries for name in release.entries))
    if best:
        release.entries = {best + name: entry for name, entry in release.entries.items()}
        other.entries = {n: entry for n, entry in other.entries.items() if n.startswith(best)}
