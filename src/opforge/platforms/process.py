"""Starts compilers and other long commands so that none outlives the build that wants it."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import IO, Any, TypeVar

from opforge.errors import BuildError, check_known

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_GUARD = ("/bin/sh", "-c", "trap '' TERM; read line; kill -TERM 0; sleep 1; kill -KILL 0")
"""Leads a command's process group, and ends it all when our end of its input closes. The kernel
closes that however we die, so no signal handler is needed, in a process that may not be ours.
SIGTERM comes first because ninja must pass it on: its compilers have groups of their own."""
_MODES = ("auto", "never")


def may_compile() -> bool:
    """What OPFORGE_BUILD says. Raises Error for a value that it cannot have."""
    setting = os.environ.get("OPFORGE_BUILD", "").strip().strip("\"'").lower() or "auto"
    check_known([setting], _MODES, "OPFORGE_BUILD cannot be {}")
    return setting == "auto"


def forbidden(subject: str, command: str, found: str = "") -> BuildError:
    return BuildError(
        f"{subject} must be compiled, and OPFORGE_BUILD=never forbids that",
        found=found,
        fix=f"run this beforehand, with a compiler and without that setting: {command}",
    )


class _Batch:
    """The commands that the threads of one in_parallel are running, so that all can be killed."""

    def __init__(self, outer: "_Batch | None" = None) -> None:
        self._outer = outer
        self._lock = threading.Lock()
        self._guards: set[IO[bytes]] = set()
        self._stopped = False

    @contextlib.contextmanager
    def including(self, guard: IO[bytes]) -> Iterator[None]:
        with self._lock:
            if self._stopped:
                raise KeyboardInterrupt
            self._guards.add(guard)
        try:
            with self._outer.including(guard) if self._outer else contextlib.nullcontext():
                yield
        finally:
            with self._lock:
                self._guards.remove(guard)
        if self._stopped:  # The command did not fail by itself, and must not be reported so.
            raise KeyboardInterrupt

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for guard in self._guards:
                guard.close()


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


def _in_group(leader: int) -> dict[str, Any]:
    """Popen's option for joining a process group, or with 0 for leading a new one."""
    if sys.version_info >= (3, 11):
        return {"process_group": leader}
    return {"preexec_fn": functools.partial(os.setpgid, 0, leader)}


@contextlib.contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Popen, for a command that is killed with all its children when the block or we end."""
    batch = _batch.get() or _Batch()
    with subprocess.Popen(
        _GUARD, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, **_in_group(0)
    ) as guard:
        assert guard.stdin is not None
        try:
            with subprocess.Popen(
                command, stdin=subprocess.DEVNULL, **_in_group(guard.pid), **options
            ) as process:
                try:
                    with batch.including(guard.stdin):
                        yield process
                finally:
                    if process.poll() is None:
                        guard.stdin.close()
                        process.wait()
        finally:
            os.killpg(guard.pid, signal.SIGKILL)


def captured(
    command: Sequence[str],
    folder: str | os.PathLike[str],
    environment: Mapping[str, str],
    timeout_s: float | None = None,
) -> tuple[int, str]:
    """The status of such a command, and all that it printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with started(command, cwd=folder, env=environment, **pipes) as process:
        output = process.communicate(timeout=timeout_s)[0]
    return process.returncode, os.fsdecode(output)


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], jobs: int
) -> list[_Result]:
    """A map on threads. An exception, Ctrl-C included, stops the commands that they started."""
    from concurrent.futures import ThreadPoolExecutor

    batch = _Batch(_batch.get())
    with ThreadPoolExecutor(jobs, initializer=_batch.set, initargs=(batch,)) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            batch.stop()
            pool.shutdown(cancel_futures=True)
            raise
