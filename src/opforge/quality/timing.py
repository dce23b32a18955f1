"""Times several candidates side by side, in interleaved rounds."""

import contextlib
import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from opforge.platforms import system

_BATCH_S = 0.01
_DEVICE_BATCH = 5
_FLUSH_BYTES = 256 << 20
"""Several times any GPU's last cache."""


@dataclass(frozen=True)
class Candidate:
    run: Callable[[], object]
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered outside the timed region."""


@dataclass(frozen=True)
class Timing:
    median_us: float
    """On an accelerator: device time with a cold cache. On the CPU: the same as wall_us."""
    spread: float
    """The interquartile range over the median."""
    wall_us: float
    """For each call when they are made back to back. It shows the host's cost on small inputs."""


def measure(
    candidates: Mapping[str, Candidate], device: torch.device, rounds: int = 15
) -> dict[str, Timing]:
    _keep_freed_memory()
    repeats, wall = {}, {name: list[float]() for name in candidates}
    on_device = wall if device.type == "cpu" else {name: [] for name in candidates}
    for name, candidate in candidates.items():
        with candidate.context():
            _wall_s(candidate.run, 2, device)
            repeats[name] = max(1, int(_BATCH_S / _wall_s(candidate.run, 3, device)))
    for _ in range(rounds):
        for name, candidate in candidates.items():
            with candidate.context():
                candidate.run()
                wall[name].append(_wall_s(candidate.run, repeats[name], device) * 1e6)
                if on_device is not wall:
                    on_device[name] += _device_us(candidate.run, device)
    timings = {}
    for name, samples in on_device.items():
        low, median, high = statistics.quantiles(samples, n=4)
        timings[name] = Timing(median, (high - low) / median, statistics.median(wall[name]))
    return timings


def _keep_freed_memory() -> None:
    """Or glibc gives large blocks back at whim, and some candidates pay to fault them in again."""
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def _wall_s(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def _device_us(run: Callable[[], object], device: torch.device) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    for _ in range(30):  # A backlog, so that the device never waits for the host below.
        flush.zero_()
    events = []
    for _ in range(_DEVICE_BATCH):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        run()
        end.record()
        events.append((start, end))
    torch.get_device_module(device).synchronize(device)
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def describe_machine(device: torch.device) -> str:
    if device.type == "cpu":
        model = system.search(system.path("/proc/cpuinfo"), r"^model name\s*: (.+)")
        name = f"{model or platform.machine()}, {torch.get_num_threads()} threads"
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return f"{name}, torch {torch.__version__}"
