"""The cost of a call under MindSpore, beside a hand-written AOT operator.

After .ci/install/mindspore.sh:
PYTHONPATH=src .tools/mindspore-2.10.0/bin/python benchmarks/mindspore_call.py
"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mindspore as ms
import numpy as np

import opforge.mindspore

ROUNDS = 21
CHAIN = 100
HAND_WRITTEN = """
#include <math.h>
#include <stdint.h>

int RmsNorm(int count, void** data, int* ranks, int64_t** shapes, const char** dtypes,
            void* stream, void* extra) {
  const float *x = data[0], *weight = data[1];
  float* out = data[2];
  const int64_t rows = shapes[0][0], hidden = shapes[0][1];
  for (int64_t row = 0; row < rows; ++row, x += hidden, out += hidden) {
    float sum = 0;
    for (int64_t i = 0; i < hidden; ++i) sum += x[i] * x[i];
    const float scale = 1 / sqrtf(sum / hidden + 1e-6f);
    for (int64_t i = 0; i < hidden; ++i) out[i] = x[i] * scale * weight[i];
  }
  return 0;
}
"""


def hand_written(folder: Path) -> ms.ops.Custom:
    (folder / "norm.c").write_text(HAND_WRITTEN)
    command = ["cc", "-O3", "-shared", "-fPIC", "norm.c", "-o", "norm.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return ms.ops.Custom(f"{folder}/norm.so:RmsNorm", lambda x, _: x, lambda x, _: x, "aot")


def chained(operator: Callable) -> Callable:
    def chain(x, weight):
        for _ in range(CHAIN):
            x = operator(x, weight)
        return x

    return chain


def single(operator: Callable) -> Callable:
    def once(x, weight):
        return operator(x, weight)

    return once


def compare(pair: list[Callable], repeats: int, calls: int) -> list[float]:
    """The median time of one call in us, for each of the two, taking turns."""
    x = ms.Tensor(np.random.default_rng(0).standard_normal((1, 8), np.float32))
    weight = ms.ops.ones(8)
    np.testing.assert_allclose(*[each(x, weight).asnumpy() for each in pair], rtol=1e-4)
    samples: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for function, times in zip(pair, samples, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                result = function(x, weight)
            result.asnumpy()
            times.append((time.perf_counter() - start) * 1e6 / (repeats * calls))
    return [statistics.median(times) for times in samples]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        operators = [hand_written(Path(folder)), opforge.mindspore.load().rms_norm]
        cases = {
            "eager": ([chained(each) for each in operators], 3, CHAIN),
            "a graph of one call": ([ms.jit(single(each)) for each in operators], 100, 1),
            f"a graph of {CHAIN} calls": ([ms.jit(chained(each)) for each in operators], 20, CHAIN),
        }
        rows = {name: compare(*case) for name, case in cases.items()}
    print(f"MindSpore {ms.__version__}, rms_norm of float32[1, 8], us a call; target 1.25x")
    print(f"{'':22} {'by hand':>9} {'opforge':>9}")
    for name, (theirs, ours) in rows.items():
        print(f"{name:22} {theirs:9.2f} {ours:9.2f} {ours / theirs:6.2f}x")


if __name__ == "__main__":
    main()
