"""A training step beside Liger, torch.compile and torchao: python benchmarks/train.py

Each candidate of each row has a process of its own. They all compile at once, and are then timed
one at a time, in interleaved rounds. docs/training.md has the method and the results.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Collection, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import plot
import torch
import train_profile
import train_worker
from train_setups import BATCH, CANDIDATES, ROWS

from opforge.quality.timing import describe_machine

COMPILE_GIB = 9
"""The most that a worker takes of the GPU's memory while it compiles."""

Figures = dict[str, dict[str, float]]
"""For each candidate of a row: step_ms, its interquartile spread, peak_gib and loss."""


class Workers:
    """A candidate that fails is reported in `failed`, and the others go on."""

    def __init__(self, rows: Iterable[str], candidates: Collection[str]) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self.failed: list[str] = []
        self._processes = {
            (row, name): ProcessPoolExecutor(1, context, train_worker.start, (row, name))
            for row in rows
            for name in ROWS[row].candidates
            if name in candidates
        }

    def compile(self, at_once: int) -> None:
        for process in self._processes.values():
            process.submit(int)  # Starts it, so that its imports need not wait for its turn.
        slowest_first = sorted(self._processes, key=lambda k: k[1] not in ("compiled", "torchao"))
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(lambda key: self._call(key, "compile"), slowest_first))

    def load(self, row: str) -> None:
        for key in self._of(row):
            self._call(key, "load")

    def measure(self, row: str, rounds: int) -> Figures:
        turns: dict[tuple[str, str], list[train_worker.Turn]] = {}
        for _ in range(rounds):
            for key in self._of(row):
                turns.setdefault(key, []).append(self._call(key, "turn"))
        return {key[1]: _summary(turns[key]) for key in self._of(row)}

    def profile(self, row: str) -> dict[str, dict[str, float]]:
        """After the timing, since a process is slower once it has been profiled."""
        found = {key[1]: self._call(key, "profile") for key in self._of(row)}
        return {name: kernels for name, kernels in found.items() if kernels}

    def stop(self, row: str) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda key: self._processes.pop(key).shutdown(), self._of(row)))

    def _of(self, row: str) -> list[tuple[str, str]]:
        return [key for key in self._processes if key[0] == row]

    def _call(self, key: tuple[str, str], method: str) -> Any:
        try:
            return self._processes[key].submit(train_worker.call, method).result()
        except Exception as error:
            self.failed.append(name := ", ".join(key))
            print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
            self._processes.pop(key).shutdown()
            return None


def _summary(turns: list[train_worker.Turn]) -> dict[str, float]:
    times = [each for turn in turns for each in turn.steps_ms]
    low, median, high = statistics.quantiles(times, method="inclusive")
    return {
        "step_ms": round(median, 2),
        "spread": round((high - low) / median, 3),
        "peak_gib": round(max(turn.peak_gib for turn in turns), 2),
        "loss": round(turns[-1].loss, 4),
    }


def table(row: str, figures: Figures) -> str:
    """Ratios are to the fastest bfloat16 candidate that is not ours."""
    peers = [v for k, v in figures.items() if k != "opforge" and not CANDIDATES[k].fp8]
    best = min(peers, key=lambda each: each["step_ms"], default=None)
    lines = [ROWS[row].title]
    for name, each in figures.items():
        line = "  {:16} {step_ms:6.1f} ms ±{spread:4.1%} {peak_gib:5.1f} GiB  loss {loss:.4f}"
        line = line.format(CANDIDATES[name].title, **each)
        if best:
            speed, memory = best["step_ms"] / each["step_ms"], each["peak_gib"] / best["peak_gib"]
            line += f"  {speed:.3f}x in {memory:.2f} of the memory"
        lines.append(line)
    return "\n".join(lines)


def publish(folder: Path, results: dict[str, Any]) -> None:
    for row, figures in results["rows"].items():
        times = {CANDIDATES[name].title: each["step_ms"] for name, each in figures.items()}
        notes = {CANDIDATES[k].title: f"{v['peak_gib']:.1f} GiB" for k, v in figures.items()}
        panels = {f"Training {ROWS[row].title}": times}
        work = "ms for forward and backward, {} x {} tokens".format(*BATCH)
        plot.publish(folder, f"training {row}", results["machine"], work, panels, notes)


def run(options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    names = [name for name in options.candidates if CANDIDATES[name].installed]
    for name in set(options.candidates) - set(names):
        print(f"leaving out {name}: {CANDIDATES[name].package} is not installed", file=sys.stderr)
    packages = {"transformers", "triton", *(CANDIDATES[name].package for name in names)}
    results: dict[str, Any] = {
        "machine": describe_machine(torch.device("cuda")),
        "versions": {name: importlib.metadata.version(name) for name in sorted(packages)},
        "rows": {},
    }
    print(results["machine"], flush=True)
    workers, start = Workers(options.rows, names), time.perf_counter()
    workers.compile(options.jobs or max(torch.cuda.mem_get_info()[0] // (COMPILE_GIB << 30), 1))
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
    for row in options.rows:
        workers.load(row)
        results["rows"][row] = figures = workers.measure(row, options.rounds)
        print(table(row, figures), flush=True)
        if options.profile:
            results.setdefault("kernels_ms", {})[row] = profiles = workers.profile(row)
            for name, kernels in profiles.items():
                print(f"  {CANDIDATES[name].title:16} {train_profile.summary(kernels)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")
        workers.stop(row)
    return results, workers.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--jobs", type=int, help="how many compile at once; by default, what fits")
    parser.add_argument("--profile", action="store_true", help="also time each kind of kernel")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--read", type=Path, help="take the results from this file instead")
    parser.add_argument("--plot", type=Path, help="update the README's plot in this folder")
    options = parser.parse_args()
    if options.read:
        results, failed = json.loads(options.read.read_text()), []
        print(*(table(*each) for each in results["rows"].items()), sep="\n")
    else:
        results, failed = run(options)
    if options.plot:
        publish(options.plot, results)
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
