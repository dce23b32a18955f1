"""Finding and asking external programs."""

import contextlib
import functools
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from opforge.errors import Error, Unavailable

QUICK_S = 5.0
"""How long a tool may take to say its version or list devices."""
_MAX_OUTPUT_BYTES = 16 << 20


class ToolFailure(Error):
    """A program could not be started, hung, crashed or reported failure. One line."""


def run(
    command: Sequence[str], timeout_s: float = QUICK_S, environ: Mapping[str, str] | None = None
) -> str:
    """What a program prints. Returns or raises on time, whatever it and its children do."""
    name = Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise ToolFailure(f"{command[0]} cannot be run: {error.strerror}") from None
    assert process.stdout is not None and process.stderr is not None
    with process.stdout, process.stderr:
        try:
            pipes = (process.stdout.fileno(), process.stderr.fileno())
            output, complaints = _collect(process, pipes, time.monotonic() + timeout_s)
        except subprocess.TimeoutExpired:
            raise ToolFailure(f"{name} hung: it gave no answer in {timeout_s:g} s") from None
        except OverflowError:
            raise ToolFailure(f"{name} printed more than {_MAX_OUTPUT_BYTES >> 20} MiB") from None
        finally:
            if process.returncode is None:
                # A process that is stuck in a driver outlives even this, so the wait is short.
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(0.2)
    if process.returncode == 0:
        return output
    ending = f"failed with status {process.returncode}"
    if process.returncode < 0:
        ending = f"crashed ({signal.strsignal(-process.returncode)})"
    said = " ".join(" ".join((complaints.strip() or output).strip().splitlines()[-3:]).split())
    raise ToolFailure(f"{name} {ending}: {said[:300]}" if said else f"{name} {ending}")


def _collect(
    process: "subprocess.Popen[bytes]", pipes: Sequence[int], deadline: float
) -> list[str]:
    """Unlike communicate(), this does not wait for a daemon that has inherited the pipes."""
    received = {pipe: bytearray() for pipe in pipes}
    poller, still_open = select.poll(), len(pipes)
    for pipe in pipes:
        poller.register(pipe, select.POLLIN)
    while still_open and time.monotonic() < deadline:
        ended = process.poll() is not None
        ready = poller.poll(0 if ended else 50)
        if ended and not ready:
            break
        for pipe, _ in ready:
            received[pipe] += (data := os.read(pipe, 1 << 16))
            if len(received[pipe]) > _MAX_OUTPUT_BYTES:
                raise OverflowError
            if not data:
                poller.unregister(pipe)
                still_open -= 1
    process.wait(max(deadline - time.monotonic(), 0))
    return [os.fsdecode(bytes(data)) for data in received.values()]


def banner(command: Sequence[str]) -> str:
    """What a compiler says to --version. One that hangs is waited for only once."""
    try:
        stamp = os.stat(command[0]).st_ctime_ns
    except OSError:
        stamp = 0
    answer = _banner(tuple(command), stamp)
    if isinstance(answer, ToolFailure):
        raise answer
    return answer


@functools.cache
def _banner(command: tuple[str, ...], stamp: int) -> str | ToolFailure:
    try:
        return run([*command, "--version"])
    except ToolFailure as failure:
        return failure


def host_release(command: Sequence[str]) -> tuple[str, str] | None:
    """A C++ compiler's family and version, such as ("gcc", "12.2.0"), if it is gcc or clang."""
    text = banner(command)
    if match := re.search(r"clang version (\d+(?:\.\d+)*)", text):
        return "clang", match[1]
    match = re.match(r"\S+ \(.*?\) (\d+(?:\.\d+)+)", text)
    return ("gcc", match[1]) if match else None


def release(version: str | None) -> tuple[int, ...]:
    """A version's leading numbers, for comparing: "2.11.0+cu130" gives (2, 11, 0)."""
    match = re.match(r"\d+(?:\.\d+)*", version or "")
    return tuple(map(int, match[0].split("."))) if match else ()


def host_compiler() -> tuple[str, ...]:
    """CXX, which may hold flags or start with ccache, else the first C++ compiler on PATH."""
    setting = os.environ.get("CXX", "").strip()
    if not setting:
        for name in ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return (os.path.abspath(path),)
        raise Unavailable("no C++ compiler is on PATH; install g++ or name one in CXX")
    try:
        words = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:
        words = [setting]
    if len(words) > 1 and Path(words[0]).name == "ccache":
        del words[0]  # The builder adds it where it helps.
    if path := shutil.which(words[0]):
        return (os.path.abspath(path), *words[1:])
    raise Unavailable(f"CXX names {words[0]!r}, which is not a program; correct or unset it")
