"""A wheel's build time beside cpp_extension's, and its start-up cost: python benchmarks/wheel.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opforge.cli.scaffold import create_project

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="peer",
    version="0.1.0",
    ext_modules=[CppExtension("peer", ["peer.cpp"], extra_compile_args=["-O3", "-g0"])],
    cmdclass={"build_ext": BuildExtension},
)
"""

KERNEL = """
#include <torch/extension.h>

at::Tensor scale_add(const at::Tensor& x, const at::Tensor& y, double alpha) {
  TORCH_CHECK(x.sizes() == y.sizes(), "x and y must have the same shape");
  const at::Tensor left = x.contiguous(), right = y.contiguous();
  at::Tensor out = at::empty_like(left);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale_add", [&] {
    const scalar_t *a = left.data_ptr<scalar_t>(), *b = right.data_ptr<scalar_t>();
    scalar_t* c = out.data_ptr<scalar_t>();
    const decltype(scalar_t{} * 1.0f) scale = alpha;
    at::parallel_for(0, x.numel(), 32768, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) c[i] = scale * a[i] + b[i];
    });
  });
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scale_add", &scale_add); }
"""

START = """
import sys, time
started = time.perf_counter()
import torch
imported = time.perf_counter()
x = torch.ones(8)
ready = time.perf_counter()
result = __import__(sys.argv[1]).scale_add(x, x, 2.0)
print(imported - started, time.perf_counter() - ready)
assert result.tolist() == [3.0] * 8
"""

PIP = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-cache-dir")


def build_s(project: Path, out: Path, *flags: str) -> float:
    """A cold build through pip. Neither side is isolated, which spares the peer a copy of torch."""
    with tempfile.TemporaryDirectory() as cache:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # Where the peer finds ninja.
        env = os.environ | {"OPFORGE_CACHE_DIR": cache, "CCACHE_DISABLE": "1", "PATH": path}
        command = [*PIP, "wheel", *OFFLINE, "--no-build-isolation", *flags, "-w", out, project]
        started = time.perf_counter()
        subprocess.run(command, env=env, check=True)
        return time.perf_counter() - started


def start_s(package: str, site: Path) -> list[float]:
    """In a new process: importing torch; then importing the package and making one call."""
    env = os.environ | {"PYTHONPATH": str(site), "OPFORGE_STRICT": "1"}
    said = subprocess.check_output([sys.executable, "-c", START, package], env=env, cwd=site)
    return [float(word) for word in said.split()]


def main(work: Path) -> None:
    create_project(work / "myops")
    (work / "peer").mkdir()
    (work / "peer/setup.py").write_text(SETUP)
    (work / "peer/peer.cpp").write_text(KERNEL)

    out, site = work / "out", work / "site"
    ours = statistics.median(build_s(work / "myops", out, "-Cplatforms=cpu") for _ in range(3))
    theirs = build_s(work / "peer", out)
    print("pip wheel of scale_add for the CPU, cold")
    print(f"  opforge                       {ours:7.2f} s (median of 3)")
    print(f"  setuptools and cpp_extension  {theirs:7.2f} s")
    print(f"  {theirs / ours:.1f}x faster; the target is 10x")

    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, *out.glob("*.whl")], check=True)
    rounds = [(start_s("myops", site), start_s("peer", site)) for _ in range(6)][1:]
    torch_s = statistics.median(run[0] for pair in rounds for run in pair)
    print(f"import and first call, after import torch ({torch_s * 1e3:.0f} ms), median of 5")
    for name, runs in zip(("opforge", "cpp_extension"), zip(*rounds, strict=True), strict=True):
        added_s = statistics.median(run[1] for run in runs)
        print(f"  {name:29} {added_s * 1e3:7.1f} ms {added_s / torch_s:6.1%}")
    print("  the target is under 10%")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
