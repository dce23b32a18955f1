"""Times `opforge explain` on large logs, beside Python iterating over the same file's lines.

Usage: python benchmarks/explain.py [MEGABYTES]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

TORCH = "/opt/venv/lib/python3.11/site-packages/torch/include"
LAST = "/usr/bin/ld: cannot find -lcudart: No such file or directory\n"


def word(number: int) -> str:
    """Distinct, and not only in its digits."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def warnings(number: int) -> str:
    name = f"csrc/{word(number)}.cu"
    return (
        f"[{number}/900000] nvcc -I{TORCH} -O3 -Werror=format -std=c++17 -c {name}\n"
        f"In file included from {name}:3:\n"
        f"{TORCH}/c10/util/Exception.h:{number % 900}:7: warning: unused variable 'x'\n"
        "   41 |   int x = 0;\n"
        "      |       ^\n"
    )


def decorated(number: int) -> str:
    prefix = f"2026-01-02T03:04:05.{number % 10**7:07}Z #8 {number % 999}.5 \x1b[1m"
    return "".join(f"{prefix}{line}\x1b[0m\r\n" for line in warnings(number).splitlines())


LOGS: dict[str, Callable[[int], str]] = {
    "commands and warnings": warnings,
    "the same, coloured, in Docker in CI": decorated,
    "one error over and over": lambda n: (
        f"k.cu:{n}:9: fatal error: a.h: No such file or directory\n"
    ),
    "a new error on every line": lambda n: f"csrc/k.cu:7:9: error: '{word(n)}' was not declared\n",
    "a new warning on every line": lambda n: f"csrc/k.cu:7:9: warning: '{word(n)}' is not used\n",
    "a new complaint on every line": lambda n: (
        f"-- Looking for {word(n)} in /usr/lib - not found\n"
    ),
    "one line": lambda n: f"error: cannot open {word(n)} " * 20,
}


def pieces(piece: Callable[[int], str], size: int) -> Iterator[str]:
    for number in itertools.count():
        if size <= 0:
            break
        text = piece(number)
        size -= len(text)
        yield text
    yield "\n" + LAST


def iterate_s(path: Path) -> float:
    started = time.process_time()
    with path.open(encoding="utf-8") as lines:
        for _ in lines:
            pass
    return time.process_time() - started


def explain(path: Path) -> tuple[float, float]:
    """The whole command's CPU seconds and peak megabytes."""
    # A child's peak starts from its parent's, so a small process starts the measured one.
    script = (
        "import resource, subprocess, sys\n"
        "command = [sys.executable, '-m', 'opforge', 'explain', '--json', sys.argv[1]]\n"
        "out = subprocess.check_output(command)\n"
        "assert b'missing-link-library' in out, 'the last error was lost'\n"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"
    )
    cpu_s, peak_mb = subprocess.check_output([sys.executable, "-c", script, path]).split()
    return float(cpu_s), float(peak_mb)


def main() -> None:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    print(f"{f'{megabytes} MB of':36}  iterate  explain  ratio    peak   (CPU time)")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "build.log")
        for name, piece in LOGS.items():
            with path.open("w", encoding="utf-8", newline="") as file:
                file.writelines(pieces(piece, megabytes * 10**6))
            baseline_s = min(iterate_s(path) for _ in range(3))
            cpu_s, peak_mb = explain(path)
            ratio = cpu_s / baseline_s
            print(f"{name:36} {baseline_s:6.3f} s {cpu_s:6.2f} s {ratio:5.0f}x {peak_mb:4.0f} MB")


if __name__ == "__main__":
    main()
