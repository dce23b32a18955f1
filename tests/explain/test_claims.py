"""Wordings made up for these tests: no rule has any of them word for word."""

import pytest

from opforge.explain.rules.claims import claims
from support.explain import kinds


@pytest.mark.parametrize(
    ("kind", "sentence"),
    [
        ("host-compiler-too-old", "Sorry, the minimum gcc version for myops is 9"),
        ("host-compiler-too-old", "Please use a more recent clang"),
        ("host-compiler-too-new", "With CUDA 11.8, use g++ 11 or older"),
        ("cuda-version-mismatch", "myops needs CUDA 12.3+, and gcc is fine"),
        ("unsupported-gpu-arch", "myops only supports Hopper GPUs"),
        ("unsupported-gpu-arch", "Build for sm_100a with CUDA 12.8 or newer"),
        ("gpu-arch-undetected", "TORCH_CUDA_ARCH_LIST is empty"),
        ("no-kernel-image", "this wheel wasn't built for your GPU"),
        ("toolkit-not-found", "Please export ROCM_PATH first"),
        ("compiler-not-found", "Couldn't locate MSVC/Clang on this machine"),
        ("cann-env-not-set", "ASCEND_INSTALL_PATH must be set"),
        ("soc-version-mismatch", "Ascend310P3 is not a supported chip"),
        ("vendor-sdk-mismatch", "found NVSHMEM 2.9, which is too old"),
        ("submodule-missing", "CUTLASS is missing"),
        ("glibc-glibcxx-too-old", "myops needs glibc 2.28 or later"),
        ("cxx-standard-too-low", "Build myops as C++20 or newer"),
    ],
)
@pytest.mark.parametrize(
    "frame",
    ["RuntimeError: {}", "CMake Error at a.cmake:3 (message):\n  {}", "a.h:3:2: error: #error {}"],
)
def test_a_projects_own_check_is_read_by_its_subject_and_predicate(kind, sentence, frame):
    assert kinds(frame.format(sentence)) == [kind]


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: To use CUDA graphs, install Python 3.10 or later",
        "RuntimeError: gcc ran. The cache is too old",
        "RuntimeError: CUDA tensor shapes do not match",
        "RuntimeError: this quantizer is only supported on GPU.",
        "ValueError: Please set device_map to 'cuda' devices",
        "FileNotFoundError: /opt/gcc/cuda/notes.txt not found",
        "a.cc:3:5: error: 'compiler' is not defined",
        "a.cu(3): error: no instance of overloaded function matches the argument list",
    ],
)
def test_cues_that_are_about_something_else_name_no_cause(line):
    assert kinds(line) == ["unknown"]


def test_an_unmarked_remark_is_a_cause_only_in_a_failure_that_has_no_other():
    remark = "hipcc is not installed, so the HIP kernels are left out\n"
    assert kinds(remark) == []
    assert kinds(remark + "make: *** [all] Error 1\n") == ["compiler-not-found"]
    assert kinds(remark + "a.cc:1:1: error: expected ';'\n") == ["unknown"]


def test_a_predicate_goes_to_the_nearest_subject():
    assert claims("CUDA 12 needs gcc 12 or older, and NCCL is missing").splitlines()[1:] == [
        "compiler new gcc",
        "sdk missing NCCL",
    ]
