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


@pytest.mark.parametrize(
    "log",
    [
        "0 Error(s)",
        "max abs error: 0.0001",
        "Test PASSED, relative error 1e-7",
        "========= ERROR SUMMARY: 0 errors",
        "INFO nvcc not found\nepoch 1 loss 0.3",
        "NCCL library not found\nServing on port 8000",
        "Flash attention requires Ampere or newer. Switching to eager attention.",
        "Could not find ninja, so make is used instead",
        "cuDNN version: Could not collect",
        "Could not find nvcc\n-- Configuring done\n-- Build files have been written to: /b",
        "Could not find nvcc\n[2/2] Linking CXX shared library liba.so",
        "SKIPPED [1] test_a.py:4: nvcc not found\n1 passed, 1 skipped in 0.01s",
    ],
)
def test_a_run_that_did_not_fail_has_no_cause(log):
    assert kinds(log) == []


@pytest.mark.parametrize(
    "end", ["1 failed, 3 passed in 1s", "3 passed, 1 error in 1s", "[1/2] Linking liba.so"]
)
def test_an_unfinished_or_partly_failed_run_does_not_end_in_success(end):
    assert kinds(f"Could not find nvcc\n{end}\n") == ["toolkit-not-found"]


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: Expected CUDA 0 but the tensor is elsewhere",
        "ValueError: myop requires CUDA 2D tensors",
        "RuntimeError: expected torch 32-bit floats",
        "ValueError: incompatible torch dtype float64",
        "RuntimeError: Hopper kernel requires head_dim to be a multiple of 8",
        "RuntimeError: sm90 GEMM: shapes do not match",
        "RuntimeError: CUDA error: invalid configuration argument at hopper/flash.cu:3",
        "ValueError: Unknown environment Hopper-v4",
        "ValueError: Unsupported architecture: resnet51",
        "RuntimeError: Custom op foo is not available for dtype int8",
        "RuntimeError: CUDA driver error: out of memory, insufficient free space",
        "RuntimeError: no ninja targets were given",
        '    text = "liba.so: cannot open shared object file"\nE   AssertionError: 2 != 3',
    ],
)
def test_a_mistake_in_a_call_is_not_blamed_on_the_installation(line):
    assert kinds(line) == ["unknown"]


@pytest.mark.parametrize(
    ("log", "said", "unsaid"),
    [
        ("OSError: Cannot find cudnn64_9.dll", "add_dll_directory", "LD_LIBRARY_PATH"),
        ("ImportError: Library not loaded: @rpath/libavutil.59.dylib", "otool", " LD_LIBRARY"),
        ("LINK : fatal error LNK1104: cannot open file 'python312.lib'", "LIB", "LIBRARY_PATH"),
        ("Unable to load any of {libcudnn.so.9.1.0, libcudnn.so.9}", "libcudnn.so.9*", "9.1.0"),
        ("C:/t/a.c:7: error: include file 'Python.h' not found", "embedded", "python3-dev"),
        (
            "ptxas-blackwell fatal: Value 'sm_110a' is not defined for option 'gpu-name'",
            "TRITON_PTXAS_BLACKWELL_PATH",
            "TORCH_CUDA_ARCH_LIST",
        ),
        (
            "from torch._C import *\nImportError: libtorch_cpu.so: cannot open shared object file",
            "reinstall torch",
            "Import torch before",
        ),
        (
            "ImportError: /opt/conda/envs/a/lib/libfoo.so: undefined symbol: foo_init",
            "came with a package",
            "add the source",
        ),
    ],
)
def test_advice_fits_the_system_and_the_program_that_the_log_shows(log, said, unsaid):
    (cause,) = explained(log).causes
    assert said in cause.fix
    assert unsaid not in cause.fix


@pytest.mark.parametrize(
    "error",
    [
        "a.c:3:13: error: 'bool' cannot be defined via 'typedef'",
        "a.h:9:7: error: 'is_arithmetic' cannot be specialized [-Winvalid-specialization]",
    ],
)
def test_code_that_only_a_newer_compiler_rejects_is_named_so(error):
    assert kinds(error) == ["host-compiler-too-new"]


def test_a_header_that_is_not_included_is_not_sought_on_a_kernels_include_path():
    (cause,) = explained("cpu.cc:1:6: error: 'vector' is not a member of 'std'").causes
    assert (cause.kind, cause.kernel_fix) == ("missing-header", "")
