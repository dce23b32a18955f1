"""Where the device's time goes in a training step."""

import collections
import re
from collections.abc import Callable

import torch

STEPS = 3

KINDS = {
    "attention": r"cudnn|sdpa|flash|fmha",
    "products": r"nvjet|gemm|cutlass|cublas|with_epilogue"
    r"|^_(multiply|accumulate)$|^_moe_bwd_|_proj_",  # Our experts' and Liger's, in Triton.
    "the rest": r"",
}
"""By a kernel's name. The first that matches counts."""


def kernels_ms(step: Callable[[], object]) -> dict[str, float]:
    """Each kernel's time in one step, which must wait for the device."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for _ in range(STEPS):
            step()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.time_range.elapsed_us() / 1e3 / STEPS
    return dict(times)


def summary(kernels: dict[str, float]) -> str:
    totals = dict.fromkeys(KINDS, 0.0)
    for name, ms in kernels.items():
        totals[next(kind for kind, words in KINDS.items() if re.search(words, name))] += ms
    return "  ".join(f"{kind} {ms:5.1f} ms" for kind, ms in totals.items())
