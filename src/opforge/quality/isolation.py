"""Runs verify in a worker process, so that a kernel which crashes does not end the run.

One worker serves the whole run, and is replaced only after a crash. It is started afresh, not
forked: a fork can use neither CUDA nor the threads on which CPU kernels must be tested. This
process never imports PyTorch, so the worker's import is the only one.
"""

import contextlib
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe

from opforge.errors import Error
from opforge.platforms import tools
from opforge.quality.results import DeviceLost, Request, Result, Step, Watcher
from opforge.quality.sanitize import Sanitized, take_over
from opforge.runtime import registry, scope

_START = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as it; it.work(int(sys.argv[1]))"
)
_PR_SET_PDEATHSIG = 1
_STDERR = 2


def run(
    request: Request, watch: Watcher, *, keep_stdout_clear: bool, under: Sanitized | None = None
) -> Iterator[list[Result]]:
    """The results of each task. keep_stdout_clear: what kernels print goes to stderr."""
    if not under and (registry.additions or scope.current.get() != scope.Scope()):
        # What the caller has registered, or its open policy or trace, exists only in this process.
        yield from _run_here(request, watch)
        return
    while True:
        step = crash = None
        with _worker(_STDERR if keep_stdout_clear else None, under) as (process, connection):
            connection.send(request)
            for message in _messages(connection):
                match message:
                    case None:
                        return
                    case Error():
                        raise message
                    case Step():
                        watch(step := message)
                    case Result():
                        crash = message
                    case list():
                        finished = request.finished + 1
                        request = dataclasses.replace(request, finished=finished, crashed=())
                        step = None
                        yield message
        ending = tools.ending(process.returncode)
        if crash is None and step is not None:
            crash = step.result
            crash.fail(f"{step.where}: {ending}")
        finding = under.finding() if under else ""
        if crash is None or crash.impl in [earlier.impl for earlier in request.crashed]:
            raise Error(f"the process that runs the kernels {ending} outside any kernel{finding}")
        crash.detail += finding
        request = dataclasses.replace(request, crashed=(*request.crashed, crash))


def work(descriptor: int) -> None:
    """The worker's main function."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # A kernel may never return.
    os.set_inheritable(descriptor, False)
    take_over()
    from opforge.quality.session import carry_out

    with Connection(descriptor) as parent:
        try:
            for results in carry_out(parent.recv(), parent.send):
                parent.send(results)
            parent.send(None)
        except DeviceLost as lost:
            parent.send(lost.result)
        except Error as error:
            parent.send(Error(str(error)))
        except KeyboardInterrupt:  # The parent has had it too.
            sys.exit(128 + signal.SIGINT)


def _run_here(request: Request, watch: Watcher) -> Iterator[list[Result]]:
    from opforge.quality.session import carry_out

    try:
        yield from carry_out(request, watch)
    except DeviceLost as lost:
        lost.result.detail += "\nThe device is lost to this process, so the run ends here."
        yield [lost.result]


@contextlib.contextmanager
def _worker(
    stdout: int | None, under: Sanitized | None
) -> Iterator[tuple["subprocess.Popen[bytes]", Connection]]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
        process = subprocess.Popen(
            under.command(command) if under else command,
            env=under.environment() if under else None,
            pass_fds=[theirs.fileno()],
            stdout=stdout,
        )
    with ours, process:
        try:
            yield process, ours
        except BaseException:
            process.terminate()
            raise


def _messages(connection: Connection) -> Iterator[object]:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            yield connection.recv()
