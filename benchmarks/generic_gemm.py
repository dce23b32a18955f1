"""gemm + bias + GELU beside PyTorch's three ways: python benchmarks/generic_gemm.py [DEVICE]"""

import functools
import random
import statistics
import sys

import torch
from torch.nn import functional

import opforge
from opforge import ops
from opforge.quality.cases import open_device
from opforge.quality.timing import Candidate, Timing, describe_machine, measure


def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def fused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


def ours(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return ops.generic_gemm(x, weight, bias, trans_b=True, activation="gelu")


def measure_shuffled(
    candidates: dict[str, Candidate], device: torch.device, orders: int
) -> dict[str, Timing]:
    """A large product draws all the power there is, so its clock depends on what ran before it."""
    shuffle, runs = random.Random(0), []
    for _ in range(orders):
        order = shuffle.sample(list(candidates.items()), len(candidates))
        runs.append(measure(dict(order), device, rounds=2))
    timings = {}
    for name in candidates:
        low, median, high = statistics.quantiles([run[name].median_us for run in runs], n=4)
        wall_us = statistics.median(run[name].wall_us for run in runs)
        timings[name] = Timing(median, (high - low) / median, wall_us)
    return timings


def kernels_of(candidate: Candidate) -> str:
    with candidate.context(), torch.profiler.profile() as profile:
        candidate.run()
        torch.accelerator.synchronize()
    return ", ".join(event.name for event in profile.events() if event.device_type.name != "CPU")


def main() -> None:
    device = open_device(sys.argv[1] if len(sys.argv) > 1 else None)
    peers, kinds = {"eager": eager}, ["vendor"]
    if device.type == "cpu":
        cases = [(dtype, rows, 512, 1792) for dtype in ("float32", "bfloat16") for rows in (256, 1)]
    else:
        peers |= {"fused": fused, "torch.compile": torch.compile(eager, dynamic=False)}
        kinds.append("portable")
        cases = [("bfloat16", rows, 4096, 14336) for rows in (8192, 16, 1)]
        cases.append(("bfloat16", 1, 512, 512))  # So small that the host's cost is all there is.

    print(describe_machine(device))
    largest: dict[str, Candidate] = {}
    for dtype, rows, depth, columns in cases:
        x, weight, bias = (
            torch.randn(shape, dtype=getattr(torch, dtype), device=device)
            for shape in ((rows, depth), (columns, depth), (columns,))
        )
        args = x, weight * depth**-0.5, bias
        candidates = {name: Candidate(functools.partial(f, *args)) for name, f in peers.items()}
        for kind in kinds:
            policy = functools.partial(opforge.policy, prefer=kind, strict=True)
            candidates[f"ours, {kind}"] = Candidate(functools.partial(ours, *args), policy)
        largest = largest or candidates
        timings = measure_shuffled(candidates, device, orders=25 if rows > 256 else 5)
        best_us = min(timings[name].median_us for name in peers)
        print(f"\n{dtype} {rows} x {depth} x {columns}")
        print(f"  {'':16}{'median us':>10}{'spread':>8}{'/ best peer':>13}{'wall us':>10}")
        for name, timing in timings.items():
            print(
                f"  {name:16}{timing.median_us:10.1f}{timing.spread:8.1%}"
                f"{timing.median_us / best_us:13.3f}{timing.wall_us:10.1f}"
            )
    if device.type != "cpu":  # Last, because the profiler slows every later launch.
        print("\nkernels of the first case")
        for name in ("fused", "ours, vendor"):
            print(f"  {name:16}{kernels_of(largest[name])}")


if __name__ == "__main__":
    main()
