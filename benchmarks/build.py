"""Whole-command build times of the scaffold, beside other ways to build the same operator.

python benchmarks/build.py [cpu] [cuda]

The peers are torch.utils.cpp_extension and, for the CPU, PyTorch's stable ABI and tvm-ffi
(pip install apache-tvm-ffi).
"""

import importlib.util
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
STABLE_SOURCE = """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/Dispatch_v2.h>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

template <typename T>
void run(const Tensor& x, const Tensor& y, double alpha, Tensor& out) {
  const T *a = x.const_data_ptr<T>(), *b = y.const_data_ptr<T>();
  T* c = out.mutable_data_ptr<T>();
  RUN;
}

Tensor scale_add(Tensor x, Tensor y, double alpha) {
  Tensor out = torch::stable::empty_like(x);
  THO_DISPATCH_V2(x.scalar_type(), "scale_add", AT_WRAP([&] { run<scalar_t>(x, y, alpha, out); }),
                  AT_EXPAND(AT_FLOATING_TYPES), ScalarType::Half, ScalarType::BFloat16);
  return out;
}

STABLE_TORCH_LIBRARY(peer, m) { m.def("scale_add(Tensor x, Tensor y, float alpha) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(peer, CPU, m) { m.impl("scale_add", TORCH_BOX(&scale_add)); }
""".replace("RUN", CPU_RUN.replace("at::", "torch::stable::"))
# It has no 16-bit types and no thread pool, so it is given less to compile.
TVM_SOURCE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

template <typename T>
void run(TensorView x, TensorView y, double alpha, TensorView out) {
  const T *a = static_cast<T*>(x.data_ptr()), *b = static_cast<T*>(y.data_ptr());
  T* c = static_cast<T*>(out.data_ptr());
  for (int64_t i = 0; i < x.numel(); ++i) c[i] = alpha * a[i] + b[i];
}

void scale_add(TensorView x, TensorView y, double alpha, TensorView out) {
  (x.dtype().bits == 64 ? run<double> : run<float>)(x, y, alpha, out);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale_add, scale_add);
"""
_LOAD = "import sys; from torch.utils.cpp_extension import load; load('peer', [sys.argv[1]]{})"
# Importing tvm_ffi imports PyTorch if it can, which would count against it.
_TVM_BUILD = (
    "import sys; sys.modules['torch'] = None; import tvm_ffi.cpp; "
    "tvm_ffi.cpp.build('peer', sources=[sys.argv[1]])"
)
PEERS = {
    "cpu": {
        "cpp_extension": ("aten.cc", CPU_SOURCE.replace("RUN", CPU_RUN), _LOAD.format("")),
        "stable ABI": ("stable.cc", STABLE_SOURCE, _LOAD.format(", is_python_module=False")),
        "tvm-ffi": ("tvm.cc", TVM_SOURCE, _TVM_BUILD),
    },
    "cuda": {
        "cpp_extension": (
            "aten.cu",
            CUDA_KERNEL + CPU_SOURCE.replace("RUN", CUDA_RUN),
            _LOAD.format(""),
        )
    },
}
ROUNDS = 3


def timed(command: list[str], cache: Path) -> tuple[float, float]:
    """Seconds, and the peak memory of the largest process in MB."""
    env = os.environ | {
        "OPFORGE_CACHE_DIR": str(cache),
        "TORCH_EXTENSIONS_DIR": str(cache),
        "TVM_FFI_CACHE_DIR": str(cache),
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
    ours = ["-m", "opforge", "build", str(folder / "myops"), "--platform", platform]
    commands = {"opforge": ours + ["--arch", "sm_90"] * (platform == "cuda")}
    for peer, (name, source, program) in PEERS[platform].items():
        if peer != "tvm-ffi" or importlib.util.find_spec("tvm_ffi"):
            (folder / name).write_text(source)
            commands[peer] = ["-c", program, str(folder / name)]
    runs: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for number in range(ROUNDS):
        for rival, command in commands.items():
            if number == 0 or rival != "cpp_extension":  # It takes most of a minute.
                cache = Path(tempfile.mkdtemp(dir=folder))
                for state in ("empty cache", "nothing changed"):
                    runs.setdefault((state, rival), []).append(timed(command, cache))
    for (state, rival), each in sorted(runs.items()):
        seconds, megabytes = map(statistics.median, zip(*each, strict=True))
        ratio = seconds / statistics.median(run[0] for run in runs[state, "opforge"])
        print(f"{platform:5}{state:16}{rival:14}{seconds:6.2f} s {megabytes:5.0f} MB {ratio:5.1f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timed(["-m", "opforge", "new", str(folder / "myops")], folder)
        for platform in sys.argv[1:] or ["cpu"]:
            compare(platform, folder)


if __name__ == "__main__":
    main()
