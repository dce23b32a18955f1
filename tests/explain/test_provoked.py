"""Real tools are made to fail, and what they print is explained."""

import re
import sys

import pytest

from opforge.explain.summary import summarize_failure
from support import TOOLS, cli, run, write
from support.explain import explained

FILES = {
    "empty.cc": "int main() {}",
    "empty.cu": "",
    "header.cc": "#include <cudnn_absent.h>",
    "vector.cc": "#include <cstddef>",
    "vendored.cc": "#include <fmt_absent/core.h>",
    "thc.cc": "#include <THC/THC.h>",
    "check.cc": "void f(int x) { AT_CHECK(x); }",
    "optional.cc": "#include <cstddef>\n#include <optional>\nstd::optional<int> x;",
    "nccl.cc": "ncclConfig_t config;",
    "typo.cc": "int main() { retrun 0; }",
    "own.cc": "namespace mine { int run(int); }\nint main() { return mine::run(1); }",
    "torch.cc": "namespace c10 { int gone(long); }\nint f() { return c10::gone(1); }",
    "string.cc": """
        #include <string>
        namespace c10 { int warn(const std::string&); }
        int f(const std::string& text) { return c10::warn(text); }
    """,
    "uses.cc": "int dep();\nint main() { return dep(); }",
    "dep.cc": "int dep() { return 0; }",
    "new.map": "GLIBCXX_3.4.99 { global: *; };",
    "old.map": "GLIBCXX_3.4.1 { global: *; };",
    "half.cu": """
        #include <cuda_fp16.h>
        __global__ void k(__half* x, float* y) { y[0] = x[0] * y[1]; }
    """,
    "wgmma.cu": '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }',
    "template.cc": """
        #include <bits/stl_function.h>
        struct S {};
        bool b = std::less<S>()(S(), S());
    """,
    "cc1plus": "#!/bin/sh\nkill -9 $$\n",
    "build.ninja": "rule c\n  command = true\nbuild a: c third_party/cutlass/a.cu\n",
    "pkg/pyproject.toml": """
        [build-system]
        requires = []
        build-backend = "backend"
        backend-path = ["."]
    """,
    "pkg/backend.py": """
        def get_requires_for_build_wheel(config_settings=None):
            import torch
    """,
}
LOAD = '"$PYTHON" -I -c "import ctypes; ctypes.CDLL(\'./a.so\')"'
SHARED = "g++ -shared -fPIC"
HIP = "clang++-22 -x hip -c empty.cc"


def cmake(*lines):
    text = "\\n".join(["cmake_minimum_required(VERSION 3.18)", "project(p NONE)", *lines])
    return f"printf '{text}\\n' > CMakeLists.txt; cmake -B build ."


QUICK = [
    ("missing-header", "g++ -fdiagnostics-color=always -c header.cc"),
    ("missing-header", "nvcc -x cu -c header.cc"),
    ("cxx-stdlib-not-found", "g++ -nostdinc++ -c vector.cc"),
    ("submodule-missing", "echo g++ -Ithird_party/fmt_absent; g++ -c vendored.cc"),
    ("submodule-missing", "mkdir -p deps/cub; " + cmake("add_subdirectory(deps/cub)")),
    ("removed-framework-api", "g++ -c thc.cc"),
    ("removed-framework-api", "g++ -c check.cc"),
    ("cxx-standard-too-low", "g++ -std=c++14 -c optional.cc"),
    ("host-compiler-too-old", "g++ -std=c++47 -c empty.cc"),
    ("host-compiler-too-new", "nvcc -U__GNUC__ -D__GNUC__=99 -c empty.cu"),
    ("vendor-sdk-mismatch", "g++ -c nccl.cc"),
    ("compiler-oom", "chmod +x cc1plus; g++ -B. -c empty.cc"),
    (
        "compiler-not-found",
        "CUDACXX=/absent/nvcc; export CUDACXX; " + cmake("enable_language(CUDA)"),
    ),
    ("compiler-not-found", "nvcc -ccbin /absent/g++ -c empty.cu"),
    ("toolkit-not-found", "/absent/cuda/bin/nvcc -c empty.cu"),
    ("disk-full", "g++ -S empty.cc -o /dev/full"),
    ("permission-denied", "./empty.cc"),
    ("unsupported-gpu-arch", "nvcc -arch=sm_35 -c empty.cu"),
    ("unsupported-gpu-arch", "nvcc -arch=sm_80 -cubin wgmma.cu"),
    ("half-operator-ambiguity", "nvcc -ptx half.cu"),
    ("missing-link-library", "g++ empty.cc -labsent"),
    ("missing-link-library", "g++ -fuse-ld=gold empty.cc -labsent"),
    ("own-symbol-not-linked", "g++ own.cc"),
    ("own-symbol-not-linked", "g++ -g -fuse-ld=gold own.cc"),
    ("own-symbol-not-linked", f"{SHARED} own.cc -o a.so; {LOAD}"),
    ("framework-abi-mismatch", f"{SHARED} torch.cc -o a.so; {LOAD}"),
    ("cxx11-abi-mismatch", f"{SHARED} -D_GLIBCXX_USE_CXX11_ABI=0 string.cc -o a.so; {LOAD}"),
    ("missing-shared-library", f"{SHARED} dep.cc -o libdep.so; g++ uses.cc -L. -ldep; ./a.out"),
    (
        "missing-shared-library",
        f"{SHARED} dep.cc -o libdep.so; {SHARED} uses.cc -L. -ldep -o a.so; g++ a.so",
    ),
    (
        "cann-env-not-set",
        f"{SHARED} dep.cc -o libascendcl.so; {SHARED} uses.cc -L. -lascendcl -o a.so; {LOAD}",
    ),
    (
        "glibc-glibcxx-too-old",
        f"{SHARED} dep.cc -Wl,--version-script=new.map -o libdep.so; g++ uses.cc -L. -ldep;"
        f"{SHARED} dep.cc -Wl,--version-script=old.map -o libdep.so; LD_LIBRARY_PATH=. ./a.out",
    ),
    ("cmake-package-not-found", cmake("find_package(Absent REQUIRED)")),
    ("cmake-package-not-found", cmake("find_library(ABSENT absent REQUIRED)")),
    ("cmake-version-mismatch", cmake("cmake_minimum_required(VERSION 99.1)")),
    ("unknown", "g++ -c typo.cc"),
    ("unknown", cmake("find_package(Optional)") + "; g++ -c typo.cc"),
]
SLOW = [
    ("build-isolation", '"$PYTHON" -m pip wheel --no-index ./pkg'),
    ("submodule-missing", '"$(dirname "$PYTHON")/ninja"'),
    (
        "gpu-arch-undetected",
        'env -u TORCH_CUDA_ARCH_LIST CUDA_VISIBLE_DEVICES= "$PYTHON" -c '
        '"import torch.utils.cpp_extension as e; e._get_cuda_arch_flags()"',
    ),
    ("missing-header", "clang++-22 -fcolor-diagnostics -c header.cc"),
    ("cxx-stdlib-not-found", "clang++-22 -nostdinc++ -c vector.cc"),
    ("cxx-standard-too-low", "clang++-22 -std=c++14 -c optional.cc"),
    ("removed-framework-api", "clang++-22 -c check.cc"),
    ("removed-framework-api", "clang++-22 -fdiagnostics-format=msvc -c thc.cc"),
    ("missing-link-library", "clang++-22 -fuse-ld=lld empty.cc -labsent"),
    ("own-symbol-not-linked", "clang++-22 -fuse-ld=lld own.cc"),
    ("toolkit-not-found", f"{HIP} --offload-arch=gfx90a --rocm-path=/absent"),
    ("toolkit-not-found", "clang++-22 --cuda-path=/absent -c empty.cu"),
    ("unsupported-gpu-arch", f"{HIP} --offload-arch=gfx9999 --rocm-path={TOOLS}/rocm"),
    ("gpu-arch-undetected", f"{HIP} --offload-arch=native --rocm-path={TOOLS}/rocm"),
]


def provoke(folder, command):
    write(folder, FILES)
    script = f"exec 2>&1; {command}"
    done = run("bash", "-c", script, cwd=folder, env={"PYTHON": sys.executable}, check=False)
    assert done.returncode != 0, done.stdout
    return done.stdout


@pytest.mark.parametrize(
    ("kind", "command"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_a_real_failure_is_one_cause_of_its_kind(tmp_path, kind, command):
    log = provoke(tmp_path, command)
    assert [cause.kind for cause in explained(log).causes] == [kind], log


def test_an_error_in_a_library_template_is_the_users_if_their_line_asked_for_it(tmp_path):
    (cause,) = explained(provoke(tmp_path, "g++ -c template.cc")).causes
    assert cause.own_code
    assert cause.where == "in the C++ library's headers, because of template.cc:3"


def test_opforges_own_builds_are_explained(scaffold):
    kernel = scaffold / "src/myops/scale_add/cpu.cc"
    kernel.write_text("#include <cudnn_absent.h>\n" + kernel.read_text())
    error = cli("build", scaffold, "--platform", "cpu", check=False).stderr
    assert "cpu.cc:1:10: fatal error: cudnn_absent.h: No such file or directory" in error
    assert "cuDNN's development files" in error


def test_a_build_shows_each_of_the_users_errors_up_to_a_limit(tmp_path):
    (tmp_path / "many.cc").write_text("".join(f"int a{n} = absent{n};\n" for n in range(11)))
    summary = summarize_failure(provoke(tmp_path, "g++ -c many.cc"))
    assert re.findall(r"many.cc:(\d+):\d+: error", summary) == list("12345678")
    assert summary.endswith("... and 3 more errors")


@pytest.mark.parametrize("compiler", ["g++", "nvcc -x cu"])
def test_an_error_deep_in_templates_shows_the_users_line(tmp_path, compiler):
    header = """
        template <class T> struct Inner { static_assert(sizeof(T) == 0, "no such type"); };
        template <class T> void outer() { Inner<T> inner; }
    """
    write(tmp_path, {"third_party/a.h": header})
    (tmp_path / "k.cc").write_text('#include "third_party/a.h"\nvoid f() { outer<int>(); }\n')
    summary = summarize_failure(provoke(tmp_path, f"{compiler} -c k.cc"))
    assert re.search(r"k.cc:2:|at line 2 of k.cc", summary.splitlines()[-1])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("g++ -fsanitize=address -c own.cc; g++ own.o", "-fsanitize=address to `link-flags`"),
        ("g++ own.cc", "to `sources`"),
        ("g++ empty.cc -labsent", "`library-dirs`"),
        ("g++ -c header.cc", "`include`"),
    ],
)
def test_a_kernels_fix_names_the_key_of_build_toml(tmp_path, command, words):
    assert words in summarize_failure(provoke(tmp_path, command), kernel=True)
