"""`opforge abi diff` beside unzip and `diff -r`: python benchmarks/abi_diff.py [OLD NEW]

Without arguments it takes the MindSpore wheels that .ci/install/mindspore.sh keeps.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WHEELS = Path(__file__).resolve().parents[1] / ".tools/wheels"
ROUNDS = 3
TEXT_DIFF = """
unzip -q "$1" '*.h' '*.hpp' '*.cuh' -d old && unzip -q "$2" '*.h' '*.hpp' '*.cuh' -d new || exit 2
diff -r old new
"""


def measure(command: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) not in (0, 1) or not printed:
        sys.exit(f"{command[0]} failed")
    return wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    found = (path for v in ("2.9.0", "2.10.0") for path in WHEELS.glob(f"mindspore-{v}-*.whl"))
    wheels = [os.path.abspath(path) for path in sys.argv[1:] or found]
    if len(wheels) != 2:
        sys.exit("name two wheels, or run .ci/install/mindspore.sh")
    commands = {
        "unzip and diff -r": ["sh", "-c", TEXT_DIFF, "sh", *wheels],
        "opforge abi diff": [sys.executable, "-m", "opforge", "abi", "diff", *wheels],
    }
    rounds = [[measure(command) for command in commands.values()] for _ in range(ROUNDS)]
    rows = [
        list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
    ]
    print(f"{' to '.join(map(os.path.basename, wheels))}, median of {ROUNDS}")
    for name, (wall_s, cpu_s, megabytes) in zip(commands, rows, strict=True):
        ratio = wall_s / rows[0][0]
        print(f"{name:18} {wall_s:6.2f} s {ratio:5.2f}x {cpu_s:6.2f} CPU s {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
