"""linear_cross_entropy and its backward pass beside their peers: python benchmarks/loss.py"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from opforge import ops
from opforge.quality.timing import Candidate, describe_machine, measure

TOKENS, CLASSES = 8192, 128256
EVERY_TERM = {"soft_cap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}


def eager(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> torch.Tensor:
    logits = torch.nn.functional.linear(hidden, weight, bias)
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    logits = logits.float()
    loss = torch.nn.functional.cross_entropy(logits, target, label_smoothing=label_smoothing)
    return loss + z_loss * logits.logsumexp(1).square().mean() if z_loss else loss


def liger(
    *args: torch.Tensor, soft_cap: float | None = None, z_loss: float = 0.0, **others: Any
) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(
        *args, softcap=soft_cap, lse_square_scale=z_loss, **others
    )


def step(loss: Callable[..., Any], *args: torch.Tensor, **terms: Any) -> object:
    leaves = [each for each in (*args, terms.get("bias")) if getattr(each, "requires_grad", False)]
    return torch.autograd.grad(loss(*args, **terms), leaves)


def peak_mib(run: Callable[[], object]) -> float:
    """Beyond the inputs. It includes both gradients."""
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    run()
    return (torch.accelerator.max_memory_allocated() - before) / 2**20


def compare(
    title: str, device: torch.device, width: int, trained: bool = True, **terms: Any
) -> None:
    losses: dict[str, Callable[..., Any]] = {
        "opforge": ops.linear_cross_entropy,
        'opforge, precompute="none"': functools.partial(
            ops.linear_cross_entropy, precompute="none"
        ),
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
    }
    if importlib.util.find_spec("liger_kernel"):
        losses["Liger"] = liger
        for size in (16, 32):
            losses[f"Liger, chunk_mem_const={size}"] = functools.partial(
                liger, chunk_mem_const=size
            )
    hidden = torch.randn(TOKENS, width, device=device).bfloat16().requires_grad_()
    weight = (torch.randn(CLASSES, width, device=device) / 50).bfloat16().requires_grad_(trained)
    args = hidden, weight, torch.randint(CLASSES, (TOKENS,), device=device)
    runs = {name: functools.partial(step, loss, *args, **terms) for name, loss in losses.items()}
    timings = measure({name: Candidate(run) for name, run in runs.items()}, device, rounds=3)
    print(f"width {width}, {title}")
    for name, run in runs.items():
        print(f"  {name:26} {timings[name].median_us / 1e3:6.1f} ms {peak_mib(run):8.0f} MiB")


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise SystemExit("this benchmark needs a GPU")
    print(f"{describe_machine(device)}, bfloat16, {TOKENS} tokens, {CLASSES} classes")
    bias = torch.randn(CLASSES, device=device).bfloat16().requires_grad_()
    compare("plain", device, 2048)
    compare("soft cap", device, 2048, soft_cap=30.0)
    compare("frozen weight", device, 2048, trained=False)
    compare("bias, soft cap, smoothing and z-loss", device, 2048, bias=bias, **EVERY_TERM)
    compare("plain", device, 4096)


if __name__ == "__main__":
    main()
