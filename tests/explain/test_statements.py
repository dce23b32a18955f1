"""A project's own message names its cause, whatever the wording. The logs are made up."""

import pytest

from support.explain import explained, kinds, shown

STATEMENTS = {
    "toolkit-not-found": [
        "nvcc not found on PATH",
        "The CUDA toolkit is missing",
        "Unable to locate ptxas",
        "No CUDA installation was found",
    ],
    "cuda-version-mismatch": [
        "myops requires CUDA 12.8 or newer",
        "CUDA 11.8 found, but 12.1 is required",
        "Unsupported CUDA version: 13.1",
        "Your nvcc version is too old",
        "The NVIDIA driver 535 is too old",
    ],
    "framework-abi-mismatch": [
        "myops was not built against torch==2.14.0",
        "libmyops.so was compiled for PyTorch 2.8, but 2.9 is not that",
        "torch version mismatch: 2.8 at build time, 2.9 now",
    ],
    "removed-framework-api": [
        "myops requires torch>=2.6",
        "Triton 3.1 is not supported",
        "_jit_compile() missing 1 required positional argument: 'with_sycl'",
    ],
    "host-compiler-too-old": ["GCC must be at least 11", "gcc 8.5 is not usable; the minimum is 9"],
    "vendor-sdk-mismatch": [
        "NCCL 2.27 or later is required",
        "myops needs ROCm >= 6.4",
        "TensorRT version 8.6 is too old",
    ],
    "unsupported-gpu-arch": [
        "gfx1201 is not supported",
        "FP8 requires compute capability 8.9 or higher",
        "None of the CUDA architectures in the list is supported",
        "SM 12.x requires CUDA >= 12.9",
    ],
    "no-kernel-image": ["myops was not compiled for sm_120", "The SM89 kernel is not available"],
    "cpu-only-build": ["Torch not compiled with CUDA enabled", "Not compiled with GPU support"],
    "extension-not-installed": [
        "CUDA extension 'myops' is not built",
        "The native extension could not be found",
    ],
    "compiler-not-found": [
        "No C++ compiler was found",
        "ninja is not installed",
        "linker `cc` not found",
    ],
    "missing-header": ["nccl.h not found", "Could not find header cudnn.h"],
    "missing-shared-library": [
        "libnccl.so.2 is missing",
        "Cannot find cudnn64_9.dll",
        "Cannot load the MPI library",
        "cuDNN shared object not found",
    ],
    "cmake-package-not-found": ["Dependency 'ucx' not found, tried pkgconfig"],
    "no-matching-wheel": ["Python 3.14 is not supported", "No matching wheel for this platform"],
}


@pytest.mark.parametrize("kind", STATEMENTS)
def test_a_statement_is_read_under_any_exception_and_as_a_logs_last_words(kind):
    for text in STATEMENTS[kind]:
        for log in (f"myops.errors.SetupError: {text}", text, f"{text}\nmake: *** [all] Error 1"):
            assert kinds(log) == [kind], log


@pytest.mark.parametrize(
    "form",
    [
        "{}, falling back to the reference",
        "setup.py:9: UserWarning: {}",
        "{}\nDone.",
        "{}\nstep 1\nstep 2\nstep 3\nstep 4\nstep 5",
    ],
)
def test_a_statement_after_which_the_program_carries_on_is_no_cause(form):
    for text in ("nvcc not found on PATH", "gfx1201 is not supported", "nccl.h not found"):
        assert kinds(form.format(text)) == []


def test_a_statement_does_not_come_before_a_marked_error_that_follows():
    log = "Torch was not built with CUDA support.\nerror: [Errno 28] No space left on device"
    assert kinds(log) == ["disk-full"]


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: Unsupported CUDA dtype: int4",
        "ValueError: Unsupported architecture 'LlamaForCausalLM'",
        "RuntimeError: expected torch.float16, and the sizes do not match",
        "RuntimeError: CUDA out of memory",
        "FileNotFoundError: weights.h5 not found",
        "AttributeError: 'torch.Size' object has no attribute 'size'",
        "a.cc:3:5: error: 'Tensor' requires 2 template arguments",
    ],
)
def test_other_uses_of_the_same_words_name_no_cause(line):
    assert kinds(line) == ["unknown"]


def test_a_missing_torch_is_not_blamed_on_the_build_when_a_program_imports_it():
    error = "ModuleNotFoundError: No module named 'torch'\n"
    assert "python -c 'import torch'" in explained(error).causes[0].fix
    assert kinds('  File "train.py", line 1, in <module>\n' + error) == ["unknown"]


@pytest.mark.parametrize(
    ("module", "kind"),
    [("myops_cuda", "framework-abi-mismatch"), ("cv2", "missing-shared-library")],
)
def test_a_dll_failure_is_read_by_the_module_that_fails(module, kind):
    assert kinds(f"ImportError: DLL load failed while importing {module}: not found") == [kind]


def test_another_librarys_symbol_is_not_taken_for_the_projects_own():
    (cause,) = explained("ImportError: a.so: undefined symbol: ibv_reg_mr").causes
    assert (cause.kind, "rdma-core" in cause.summary) == ("missing-link-library", True)


@pytest.mark.parametrize(
    "crash", ["Aborted (core dumped)", "Segmentation fault", "terminate called recursively"]
)
def test_a_crash_is_shown_with_the_line_before_it(crash):
    assert "the licence has expired" in shown(f"the licence has expired\n{crash}\n")


def test_an_uncaught_exception_is_read_with_its_message():
    log = """
        terminate called after throwing an instance of 'std::runtime_error'
          what():  generic_type: type "Plan" is already registered!
    """
    assert kinds(log) == ["duplicate-library"]


def test_a_heading_does_not_hide_the_complaint_under_it():
    assert kinds("The build said:\nnvcc not found\n") == ["toolkit-not-found"]


@pytest.mark.parametrize(
    "line", ["Argument list too long", "CUBLAS_STATUS_INVALID_VALUE", "Illegal instruction"]
)
def test_a_failure_with_which_the_log_ends_is_an_error_though_no_rule_knows_it(line):
    assert kinds(f"step 1\n{line}\n") == ["unknown"]
