"""The multi-tensor operators beside PyTorch's, over the parameters of Llama-3.2-1B.

    python benchmarks/adamw.py [--device cpu] [--dtype float32] [--layers 16]

All 16 layers take 9.2 GiB in bfloat16, and twice that in float32.
"""

import argparse
import itertools
from collections.abc import Callable

import torch

from opforge import ops
from opforge.ops.optim.lists import layer_shapes
from opforge.quality.cases import open_device
from opforge.quality.timing import Candidate, describe_machine, measure

Runs = dict[str, Callable[[], object]]


def comparisons(
    device: torch.device, dtype: torch.dtype, layers: int
) -> dict[str, tuple[int, Runs]]:
    """For each operator, the bytes that it must move and who is to move them."""
    shapes = [(128256, 2048), *layer_shapes(2048, 8192, 512) * layers, (2048,)]
    params = [torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1) for shape in shapes]
    grads = [torch.empty_like(param).uniform_(-1, 1) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    fused = torch.optim.AdamW(params, fused=True)
    fused.step()
    moments = [[fused.state[param][key] for param in params] for key in ("exp_avg", "exp_avg_sq")]
    steps, minus_one = itertools.count(2), torch.tensor(-1.0, device=device)
    nbytes = sum(param.nbytes for param in params)
    print(f"{len(params)} tensors, {nbytes / dtype.itemsize / 1e9:.2f}e9 parameters, {dtype}")
    return {
        "adamw": (
            7 * nbytes,
            {
                "opforge": lambda: ops.adamw(params, grads, *moments, next(steps)),
                "AdamW(fused=True)": fused.step,
            },
        ),
        "multi_tensor_l2norm": (
            nbytes,
            {
                "opforge": lambda: ops.multi_tensor_l2norm(grads),
                "get_total_norm": lambda: torch.nn.utils.get_total_norm(grads, foreach=True),
            },
        ),
        "multi_tensor_scale": (
            2 * nbytes,
            {
                "opforge": lambda: ops.multi_tensor_scale(grads, minus_one),
                "_foreach_mul_": lambda: torch._foreach_mul_(grads, -1.0),
            },
        ),
    }


def report(title: str, nbytes: int, runs: Runs, device: torch.device) -> None:
    timings = measure({name: Candidate(run) for name, run in runs.items()}, device, rounds=5)
    print(title)
    for name, timing in timings.items():
        print(
            f"  {name:18} {timing.median_us / 1e3:8.2f} ms ±{timing.spread:4.0%}"
            f" {timing.median_us / timings['opforge'].median_us:5.2f}x"
            f" {nbytes / timing.median_us / 1e3:7.1f} GB/s   wall {timing.wall_us / 1e3:8.2f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    device = open_device(options.device)
    print(describe_machine(device))
    found = comparisons(device, getattr(torch, options.dtype), options.layers)
    for title, (nbytes, runs) in found.items():
        report(title, nbytes, runs, device)


if __name__ == "__main__":
    main()
