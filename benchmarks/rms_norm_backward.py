"""rms_norm's backward pass on a GPU, timed as Triton's do_bench times it.

Unlike opforge bench, that lets the device wait for the host, as it may in a training step.
"""

import functools
import statistics

import torch
import torch._functorch.config
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from triton.testing import do_bench

import opforge
from opforge import ops
from opforge.quality.timing import describe_machine


def main() -> None:
    torch._functorch.config.donated_buffer = False  # Each graph is differentiated many times.
    x, weight, upstream = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((16384, 4096), (4096,), (16384, 4096))
    )
    inputs = x.requires_grad_(), weight.requires_grad_()

    def llama(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(
            x.dtype
        )

    with opforge.policy(strict=True):
        outputs = {"opforge": ops.rms_norm(*inputs)}
    outputs["F.rms_norm"] = torch.rms_norm(x, [4096], weight, 1e-6)
    outputs["torch.compile"] = torch.compile(llama)(*inputs)
    outputs["Liger"] = LigerRMSNormFunction.apply(*inputs, 1e-6)

    times_us: dict[str, list[float]] = {name: [] for name in outputs}
    for _ in range(5):
        for name, output in outputs.items():
            run = functools.partial(torch.autograd.grad, output, inputs, upstream, True)
            times_us[name].append(1e3 * do_bench(run, rep=50, return_mode="median"))
    print(describe_machine(x.device))
    for name, times in times_us.items():
        print(
            f"{name:14} {statistics.median(times):6.1f} us  ({min(times):.0f} to {max(times):.0f})"
        )


if __name__ == "__main__":
    main()
