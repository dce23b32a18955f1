"""linear_cross_entropy beside eager and Liger, forward and backward: python benchmarks/loss.py"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from opforge import ops
from opforge.quality.timing import Candidate, describe_machine, measure

TOKENS, CLASSES = 8192, 128256


def eager(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), target)


def liger(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> Any:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, target)


def step(loss: Callable[..., Any], *args: torch.Tensor) -> object:
    return torch.autograd.grad(loss(*args), args[:2])


def peak_mib(run: Callable[[], object]) -> float:
    """Beyond the inputs. It includes both gradients."""
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    run()
    return (torch.accelerator.max_memory_allocated() - before) / 2**20


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise SystemExit("this benchmark needs a GPU")
    losses = {"opforge": ops.linear_cross_entropy, "eager": eager}
    if importlib.util.find_spec("liger_kernel"):
        losses["Liger"] = liger
    print(f"{describe_machine(device)}, bfloat16, {TOKENS} tokens, {CLASSES} classes")
    for width in (2048, 4096):
        hidden = torch.randn(TOKENS, width, device=device).bfloat16().requires_grad_()
        weight = (torch.randn(CLASSES, width, device=device) / 50).bfloat16().requires_grad_()
        args = hidden, weight, torch.randint(CLASSES, (TOKENS,), device=device)
        runs = {name: functools.partial(step, loss, *args) for name, loss in losses.items()}
        timings = measure({name: Candidate(run) for name, run in runs.items()}, device, rounds=3)
        for name, run in runs.items():
            elapsed_ms = timings[name].median_us / 1e3
            print(f"width {width} {name:8} {elapsed_ms:6.1f} ms {peak_mib(run):8.0f} MiB")


if __name__ == "__main__":
    main()
