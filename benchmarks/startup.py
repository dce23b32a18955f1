"""How long doctor and env take to answer, beside import torch: python benchmarks/startup.py"""

import statistics
import subprocess
import sys
import time

ROUNDS = 9
COMMANDS = {
    "import torch": ("-c", "import torch"),
    "opforge doctor": ("-m", "opforge", "doctor"),
    "opforge env --platform cuda": ("-m", "opforge", "env", "--platform", "cuda"),
    "python, doing nothing": ("-c", "pass"),
}


def elapsed_ms(arguments: tuple[str, ...]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return (time.perf_counter() - started) * 1e3


def main() -> None:
    # The commands take turns, and the first round only warms the caches.
    rounds = [[elapsed_ms(command) for command in COMMANDS.values()] for _ in range(ROUNDS + 1)]
    timings = dict(zip(COMMANDS, zip(*rounds[1:], strict=True), strict=True))
    baseline = statistics.median(timings["import torch"])
    print(f"Median of {ROUNDS} fresh processes, vendors' tools included. The target is 0.25x.")
    for name, times in timings.items():
        median, spread = statistics.median(times), f"({min(times):.0f} to {max(times):.0f})"
        print(f"{name:28} {median:6.0f} ms {spread:16} {median / baseline:5.2f}x")


if __name__ == "__main__":
    main()
