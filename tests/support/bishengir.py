"""Compiles the Triton kernels that an NPU would be offered, and prints the findings as JSON.

    PYTHONPATH=.tools/triton-ascend:tests python -m support.bishengir

It is a program because it needs Huawei's Triton in place of the usual one. Each implementation's
own `launch` runs, on tensors that nothing touches, and each launch compiles its kernel instead. The
compiler gets as far as hivmc, which makes the binary and comes only with CANN.
"""

import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
import torch
import triton
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from opforge.frameworks.torch.calls import describe_call
from opforge.frameworks.torch.devices import TORCH_DTYPES
from support.npu import NPU, offered_triton

CHIP = "Ascend910B4"
MAX_GRID = 65535
TOKENS = 4 * 4096
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def norms(widest):
    """Rows of 1B and 8B models and of Qwen3's heads, then every shape of tile."""
    yield from ((BF16, (TOKENS, hidden)) for hidden in (2048, 4096))
    yield from ((BF16, (TOKENS, 32, 128)), (F16, (9, 1)), (F16, (9, widest - 1)))
    yield from ((F32, (9, 1 << power)) for power in range(6, widest.bit_length()))


def calls(name, module):
    """Tensors are given as shapes."""
    if name == "rms_norm":
        for dtype, x in norms(module.MAX_HIDDEN):
            yield dtype, (x, x[-1:], 1e-6, 0.0, True)
        yield BF16, ((TOKENS, 2304), (2304,), 1e-6, 1.0, False)
    elif name == "rms_norm_backward":
        for dtype, x in norms(module.MAX_HIDDEN):
            yield dtype, (x, x, x[-1:], 1e-6, 0.0)
    elif name == "swiglu_backward":
        for dtype, width in ((BF16, 8192), (BF16, 14336), (F16, 14336), (F32, 14336)):
            yield dtype, ((TOKENS, width),) * 3
    elif name in ("rope_matrix", "rope_matrix_backward"):
        for dtype, width in ((BF16, 64), (BF16, 128), (F16, 6), (F16, 22), (F32, module.MAX_WIDTH)):
            yield dtype, ((8, 32, 8192, width), (width, width), (8192, width), (8192, width))


def compiler_errors(linalg, metadata, options):
    """Runs triton-ascend's last stage, less its question to the device. None if all went well."""
    linalg, _ = compiler._parse_linalg_metadata(linalg, metadata)
    command = [
        Path(ascendnpuir.__file__).parent / "bin/bishengir-compile",
        *("kernel.mlir", "-o", "kernel", f"--target={CHIP}"),
        f"--enable-auto-multi-buffer={options.multibuffer}",
        f"--enable-auto-bind-sub-block={options.enable_auto_bind_sub_block}",
        *(f"--enable-{part}-compile=true" for part in ("hfusion", "hivm", "triton-kernel")),
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    said = done.stdout + done.stderr
    errors = re.findall(r"error: (?!External hivmc run fails)(.*)", said)
    return None if "Cannot find hivmc" in said and not errors else "; ".join(errors) or said


def compile_instead():
    """A list that gains what was wrong with each launch, or None."""
    launches, run, known = [], JITFunction.run, {}
    target = GPUTarget("npu", CHIP, 0)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    def last_stage(linalg, metadata, options):
        if linalg not in known:
            known[linalg] = compiler_errors(linalg, metadata, options)
        launches[-1] = known[linalg]
        raise RuntimeError("there is no binary")

    def compile_only(kernel, *args, grid, warmup, **options):
        launches.append(...)
        try:
            run(kernel, *args, grid=grid, warmup=True, **options)
        except Exception as error:
            if launches[-1] is ...:  # It failed before the last stage.
                launches[-1] = str(error)
        if math.prod(grid) > MAX_GRID:
            launches.append(f"a grid of {grid}")

    def with_last_stage(self, stages, options):
        add_stages(self, stages, options)
        stages["npubin"] = lambda linalg, metadata: last_stage(linalg, metadata, options)

    backend = triton.backends.backends["ascend"].compiler
    add_stages, backend.add_stages = backend.add_stages, with_last_stage
    JITFunction.run = compile_only
    return launches


def check(implementation, dtype, described, launches):
    args = [torch.empty(a, dtype=dtype) if isinstance(a, tuple) else a for a in described]
    call, _ = describe_call(implementation.folder.contract, args)
    if isinstance(refusal := implementation.prepare(call._replace(device=NPU)), str):
        return f"declined: {refusal}"
    outputs = [torch.empty(each.shape, dtype=TORCH_DTYPES[each.dtype]) for each in call.outputs]
    launches.clear()
    implementation.module.launch(*args, *outputs)
    return "; ".join(filter(None, launches)) or ("compiled" if launches else "launched nothing")


def main():
    launches, findings = compile_instead(), {}
    for name, implementation in offered_triton():
        findings[f"{name} {implementation.id}"] = {
            f"{dtype} {described}": check(implementation, dtype, described, launches)
            for dtype, described in calls(name, implementation.module)
        }
    norm = dict(offered_triton())["rms_norm"]
    wide = ((9, 32768), (32768,), 1e-6, 0.0, True)
    declined = check(norm, BF16, wide, launches)
    norm.module.MAX_HIDDEN = 32768
    beyond = [declined, check(norm, BF16, wide, launches)]
    print(json.dumps({"findings": findings, "beyond": beyond}))


if __name__ == "__main__":
    main()
