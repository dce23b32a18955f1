"""Whole-command build times of the scaffold, beside torch.utils.cpp_extension.

python benchmarks/build.py [cpu] [cuda]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CPU_SOURCE = """
#include <torch/extension.h>

torch::Tensor scale_add(torch::Tensor x, torch::Tensor y, double alpha) {
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale_add", [&] {
    const scalar_t *a = x.data_ptr<scalar_t>(), *b = y.data_ptr<scalar_t>();
    scalar_t* c = out.data_ptr<scalar_t>();
    RUN;
  });
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale_add", scale_add); }
"""
CPU_RUN = """at::parallel_for(0, x.numel(), 32768, [&](int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) c[i] = alpha * a[i] + b[i];
})"""
CUDA_KERNEL = """
template <typename T>
__global__ void kernel(const T* a, const T* b, T* c, float alpha, long count) {
  const long i = long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) c[i] = alpha * a[i] + b[i];
}
"""
CUDA_RUN = "kernel<<<(x.numel() + 255) / 256, 256>>>(a, b, c, alpha, x.numel())"
PEER_SOURCES = {
    "cpu": ("peer.cc", CPU_SOURCE.replace("RUN", CPU_RUN)),
    "cuda": ("peer.cu", CUDA_KERNEL + CPU_SOURCE.replace("RUN", CUDA_RUN)),
}
PEER = "import sys; from torch.utils.cpp_extension import load; load('peer', [sys.argv[1]])"


def timed(command: list[str], cache: Path) -> tuple[float, float]:
    """Seconds, and the peak memory of the largest process in MB."""
    env = os.environ | {
        "OPFORGE_CACHE_DIR": str(cache),
        "TORCH_EXTENSIONS_DIR": str(cache),
        "TORCH_CUDA_ARCH_LIST": "9.0",
        "CCACHE_DISABLE": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *command], env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        elapsed = time.perf_counter() - start
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return elapsed, usage.ru_maxrss / 1024


def compare(platform: str, folder: Path) -> None:
    name, source = PEER_SOURCES[platform]
    (folder / name).write_text(source)
    peer = ["-c", PEER, str(folder / name)]
    ours = ["-m", "opforge", "build", str(folder / "myops"), "--platform", platform]
    ours += ["--arch", "sm_90"] * (platform == "cuda")
    rows = {
        "cpp_extension, empty cache": [timed(peer, folder / platform)],
        "cpp_extension, nothing changed": [timed(peer, folder / platform)],
        "opforge, empty cache": [timed(ours, folder / f"{platform}{run}") for run in range(3)],
        "opforge, nothing changed": [timed(ours, folder / f"{platform}0") for _ in range(5)],
    }
    baseline_s = rows["cpp_extension, empty cache"][0][0]
    for label, runs in rows.items():
        seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
        speed = baseline_s / seconds
        print(f"{platform:5} {label:31} {seconds:6.2f} s {megabytes:6.0f} MB {speed:6.1f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timed(["-m", "opforge", "new", str(folder / "myops")], folder)
        for platform in sys.argv[1:] or ["cpu"]:
            compare(platform, folder)


if __name__ == "__main__":
    main()
