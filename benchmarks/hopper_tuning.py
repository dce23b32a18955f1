"""Checks and times the settings of two kernels on a Hopper GPU: python benchmarks/hopper_tuning.py

They are SwiGLU in a product's epilogue, beside the separate kernels, and the loss's lean pass,
beside the general one. Run it under `timeout`, since a fault in a barrier would hang.
"""

import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import opforge
from opforge import ops
from opforge.ops.loss import lean_triton, passes_triton
from opforge.ops.loss.chunks import Chunk, Slopes, Summary
from opforge.project.model import LIBRARY_ROOT

BASE = {"STAGES": 4, "LAG": 1, "STREAM": 1, "BATCH": 4, "GROUP": 8}
VARIANTS = {
    "base": {},
    "three": {"STAGES": 3},
    "nolag": {"LAG": 0},
    "cached": {"STREAM": 0},
    "short": {"GROUP": 4},
    "tall": {"GROUP": 16},
    "pairs": {"BATCH": 2},
}
SIZES = [
    *((tokens, 2048, 8192) for tokens in (2048, 4096, 8192)),
    *((tokens, 4096, 14336) for tokens in (2048, 8192)),
    *((8192, 1024, 3072), (8192, 1536, 8960), (4096, 5120, 25600), (4096, 8192, 28672)),
]
"""Tokens, width and inner width. They decide the limits in models/projections/epilogues.py."""
TILES = [(16384, 1, 32), (32768, 1, 32), (65536, 1, 32), (32768, 3, 32), (16384, 4, 32)]
FUSED = ("linear_swiglu", "swiglu_linear_backward")


def race(runs: dict[Any, Callable[[], object]]) -> dict[Any, float]:
    """Median microseconds. They are interleaved, and the device never idles or cools."""
    marks = []
    for _ in range(9):
        for name, run in runs.items():
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            run()
            start.record()
            run(), run()
            end.record()
            marks.append((name, start, end))
    torch.cuda.synchronize()
    times = {name: [a.elapsed_time(b) for n, a, b in marks if n == name] for name in runs}
    return {name: round(statistics.median(each) * 500, 1) for name, each in times.items()}


def check(name: object, got: Any, expected: Any) -> None:
    for ours, right in zip(got, expected, strict=True):
        if not (ours.float() - right.float()).norm() < 5e-3 * right.float().norm():
            raise SystemExit(f"{name} is wrong")


def build_variants(root: Path) -> Any:
    package = root / "src/variants"
    (package / "ffn").mkdir(parents=True)
    (root / "pyproject.toml").write_text('[project]\nname = "variants"\n[tool.opforge]\n')
    (package / "__init__.py").touch()
    for header in (LIBRARY_ROOT / "hopper.h", *LIBRARY_ROOT.glob("ffn/*.h")):
        shutil.copy(header, package / header.relative_to(LIBRARY_ROOT))
    for operator in FUSED:
        source, folder = LIBRARY_ROOT / "ffn" / operator, package / "ffn" / operator
        folder.mkdir()
        shutil.copy(source / "op.py", folder)
        with (folder / "build.toml").open("w") as settings:
            for name, changes in VARIANTS.items():
                shutil.copy(source / "cuda_hopper.cu", folder / f"cuda_{name}.cu")
                flags = [f"-DTUNE_{key}={value}" for key, value in (BASE | changes).items()]
                settings.write(f'[cuda_{name}]\narchs = ["sm_90a"]\nflags = {flags}\n')
    command = [sys.executable, "-m", "opforge", "build", "--platform=cuda", "--arch=sm_90"]
    subprocess.run(command, cwd=root, check=True)
    return opforge.load(root)


def epilogues(project: Any, tokens: int, width: int, inner: int) -> None:
    def variant(operator: str, name: str, *args: torch.Tensor) -> Any:
        with opforge.policy(per_op={operator: [f"vendor.cuda_{name}"]}):
            return getattr(project, operator)(*args)

    def forward() -> Any:
        gate, up = (x @ weight.T for weight in weights)
        return ops.swiglu(gate, up), gate, up

    def backward() -> Any:
        return ops.swiglu_recompute_backward(x @ down, gate, up)

    x = torch.randn(tokens, width, device="cuda").bfloat16()
    weights = (torch.randn(2, inner, width, device="cuda") / width**0.5).bfloat16()
    down, (_, gate, up) = weights[0].T.contiguous(), forward()
    arguments = (x, *weights), (x, down, gate, up)
    for operator, apart, args in zip(FUSED, (forward, backward), arguments, strict=True):
        runs = {name: functools.partial(variant, operator, name, *args) for name in VARIANTS}
        for name, run in runs.items():
            check(f"{operator}, {name},", run(), apart())
        print(tokens, width, inner, operator, race({"apart": apart} | runs), flush=True)


def loss() -> None:
    def run(tile: tuple[int, int, int] | None, products: torch.Tensor) -> Any:
        summary = Summary(*torch.empty(2, len(products), device="cuda"))
        chunk = Chunk(products, target, 0, None, 1.0, None)
        slopes = Slopes(summary.normaliser, upstream)
        lean_triton.takes = lambda *_: tile is not None
        lean_triton.TILE = dict(zip(("BLOCK", "STAGES", "num_warps"), tile or (), strict=False))
        passes_triton.summarise(chunk, summary, slopes)
        return products, summary.normaliser, summary.picked

    logits = torch.randn(4096, 128256, device="cuda").bfloat16()
    target, upstream = torch.randint(128256, (4096,)).cuda(), torch.ones(4096).cuda()
    for tile in TILES:
        check(tile, run(tile, logits.clone()), run(None, logits.clone()))
    print("loss", race({tile: functools.partial(run, tile, logits) for tile in (None, *TILES)}))


def main() -> None:
    loss()
    with tempfile.TemporaryDirectory() as folder:
        project = build_variants(Path(folder))
        for size in SIZES:
            epilogues(project, *size)


if __name__ == "__main__":
    main()
