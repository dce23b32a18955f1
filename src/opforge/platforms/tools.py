"""Finding and asking external programs."""

import contextlib
import functools
import os
import re
import selectors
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
    try:
        output, complaints = _collect(process, name, timeout_s)
    except subprocess.TimeoutExpired:
        raise ToolFailure(f"{name} hung: it gave no answer in {timeout_s:g} s") from None
    finally:
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipe.close()
        if process.returncode is None:
            # A process that is stuck in a driver outlives even this, so the wait is short.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(0.2)
    if process.returncode == 0:
        return output
    said = " ".join(" ".join((complaints.strip() or output).strip().splitlines()[-3:]).split())
    raise ToolFailure(f"{name} {ending(process.returncode)}: {said[:300]}".removesuffix(": "))


def _collect(process: "subprocess.Popen[bytes]", name: str, timeout_s: float) -> list[str]:
    """Not communicate(), which waits for a daemon that has inherited the pipes. With a short
    timeout it may instead give up, on a busy machine, before reading what a program left there."""
    deadline = time.monotonic() + timeout_s
    printed = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr) if pipe}
    with selectors.PollSelector() as pipes:
        for descriptor in printed:
            pipes.register(descriptor, selectors.EVENT_READ)
        while pipes.get_map() and time.monotonic() < deadline:
            ended = process.poll() is not None
            if not (ready := pipes.select(0 if ended else 0.05)) and ended:
                break
            for pipe, _ in ready:
                printed[pipe.fd] += (data := os.read(pipe.fd, 1 << 16))
                if len(printed[pipe.fd]) > _MAX_OUTPUT_BYTES:
                    raise ToolFailure(f"{name} printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
                if not data:
                    pipes.unregister(pipe.fd)
    process.wait(max(deadline - time.monotonic(), 0))
    return [os.fsdecode(bytes(data)) for data in printed.values()]


def ending(status: int) -> str:
    """How a process with this return code ended."""
    if status >= 0:
        return f"exited with status {status}"
    verb = "was killed by" if -status in (signal.SIGKILL, signal.SIGTERM) else "crashed with"
    return f"{verb} signal {-status} ({signal.strsignal(-status)})"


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
