"""Moves a finished build into a prefix that others share: all of it, or none."""

import contextlib
import errno
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opforge.deps.records import Record, digest, read_record, record_path
from opforge.errors import Error

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_TEXT_BYTES = 1 << 20


def check_writable(prefix: Path) -> None:
    existing = next(filter(os.path.lexists, (prefix, *prefix.parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise Error(
            f"cannot install into {prefix}",
            found=f"{existing} is not a folder that this user can write to",
            fix="name another with --prefix",
        )


def place(
    staged: Path, prefix: Path, name: str, commit: str, options: dict[str, Any]
) -> Path | None:
    """Replace the build of this name. Gives the folder that others' files went to, if any did."""
    files = {file: str(_relocated(staged / file, staged, prefix)) for file in _files(staged)}
    built, record = Record(commit, options, files), str(record_path(name))
    earlier = read_record(prefix, name)
    ours: Mapping[str, str | None] = {
        **(earlier.files if earlier else {}),
        record: digest(prefix / record),
    }
    records = (prefix / record).parent
    holding = records / f".{name}-incoming"
    displaced: Path | None = None
    try:
        with _uninterrupted(), contextlib.ExitStack() as undo:
            # The copy may fail or take a while, so it comes before anything in use is touched.
            _make_folder(records, undo)
            shutil.rmtree(holding, ignore_errors=True)
            undo.callback(shutil.rmtree, holding, ignore_errors=True)
            shutil.copytree(staged, holding / "new", symlinks=True)
            (holding / "new" / record).parent.mkdir(parents=True, exist_ok=True)
            (holding / "new" / record).write_text(json.dumps(vars(built), indent=2))

            for file in dict.fromkeys([*ours, *files]):
                target = prefix / file
                if not os.path.lexists(target):
                    continue
                if (found := digest(target)) is not None and found == ours.get(file):
                    _move(target, holding / "old" / file, undo)
                elif target.is_dir() and file in files and not target.is_symlink():
                    raise IsADirectoryError(errno.EISDIR, "a folder is in the way", str(target))
                elif file in files:
                    displaced = displaced or _new_folder(records, f"{name}-displaced-", undo)
                    _move(target, displaced / file, undo)
            for file in (*files, record):
                _move(holding / "new" / file, prefix / file, undo)
            if _interrupt_waits():
                raise InterruptedError("it was interrupted")
            undo.pop_all()
            shutil.rmtree(holding, ignore_errors=True)
    except OSError as error:
        raise Error(
            f"cannot install {name} into {prefix}, which is as it was",
            found=str(error)[:500],
            fix="correct that, or name another folder with --prefix",
        ) from None
    return displaced


def _files(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        yield from sorted(str(Path(folder, name).relative_to(root)) for name in (*files, *links))


def _relocated(path: Path, staged: Path, prefix: Path) -> str | None:
    """Point a link or a text file, such as pkg-config's, at the real prefix. Gives its digest."""
    old, new = os.fsencode(staged), os.fsencode(prefix)
    if path.is_symlink():
        target = os.fsencode(os.readlink(path))
        path.unlink()
        path.symlink_to(os.fsdecode(target.replace(old, new)))
    elif (stat := path.stat()).st_size <= _MAX_TEXT_BYTES:
        data = path.read_bytes()
        if old in data and b"\0" not in data:
            path.unlink()  # It may be read-only.
            path.write_bytes(data.replace(old, new))
            path.chmod(stat.st_mode)
    return digest(path)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _interrupt_waits() -> bool:
    waiting = signal.sigpending().intersection(INTERRUPTS)
    return any(signal.getsignal(number) != signal.SIG_IGN for number in waiting)


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir()
            undo.callback(each.rmdir)


def _new_folder(parent: Path, start: str, undo: contextlib.ExitStack) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=start, dir=parent))
    undo.callback(folder.rmdir)
    return folder


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    """A rename, so that programs which have the old library loaded keep running."""
    _make_folder(target.parent, undo)
    shutil.move(source, target)
    undo.callback(shutil.move, target, source)
