"""Advice follows the log's clues, and claims no more than the log shows. The logs are made up."""

import re

import pytest

from opforge.explain.rules import load_rules
from opforge.explain.rules.kernel_fixes import KERNEL_FIXES
from support import python
from support.explain import explained, kinds, shown

SITE = "/v/lib/python3.12/site-packages"
ISOLATED = 'File "/tmp/pip-build-env-ab12/overlay/lib/setuptools/dist.py", line 9, in run\n'
MISMATCH = (
    "RuntimeError: The detected CUDA version (12.6) mismatches the version that was used to "
    "compile PyTorch (13.0)."
)
NO_SUCH_GPU = "ptxas fatal   : Value 'sm_103a' is not defined for option 'gpu-name'"
OLD_API = "op.cc:4:3: error: 'AT_CHECK' was not declared in this scope"


def fix(log):
    return explained(log).causes[0].fix


def test_no_rule_guesses_and_each_that_names_two_causes_has_a_command():
    for rule in load_rules():
        assert not re.search("seems|probably|likely|may be", rule.summary)
        if "Either" in rule.summary:
            assert re.match(r"`[^`]+`", rule.fix), rule.summary


def test_a_kernels_fixes_are_for_kinds_that_exist():
    assert KERNEL_FIXES.keys() <= {rule.kind for rule in load_rules()}


@pytest.mark.parametrize(
    ("error", "clue", "words"),
    [
        (MISMATCH, ISOLATED, "--no-build-isolation"),
        (NO_SUCH_GPU, f"Repro: {SITE}/triton/backends/nvidia/bin/ptxas\n", "not the system's"),
        (OLD_API, "/tmp/pip-install-ab12/pkg/", "a release of the package"),
        ("a.so: undefined symbol: run", f"ImportError: {SITE}/pkg/", "came with a package"),
        ("a.so: undefined symbol: omp_get_thread_num", f"OSError: {SITE}/", "came with a package"),
    ],
)
def test_a_clue_changes_the_fix(error, clue, words):
    assert words in fix(clue + error)
    assert words not in fix(error)


def test_tritons_own_ptxas_is_replaced_through_its_variable():
    clue = f"Repro: {SITE}/triton/backends/nvidia/bin/ptxas\n"
    assert "TRITON_PTXAS_PATH" in fix(clue + NO_SUCH_GPU)


@pytest.mark.parametrize(
    "log",
    [
        f"ImportError: {SITE}/pkg/_C.so: undefined symbol: _ZN4mine3runEi",
        f"ImportError: {SITE}/pkg/_C.so: undefined symbol: cuInit",
        f"{SITE}/pkg/csrc/{OLD_API}",
        f"{SITE}/pkg/csrc/a.cu:1:1: fatal error: cutlass/half.h: No such file or directory",
        f"{SITE}/pkg/csrc/a.cc:1:1: error: 'uint8_t' does not name a type",
        f"{SITE}/pkg/csrc/a.cc:1:1: error: 'Half2' is not a member of 'c10'",
    ],
)
def test_the_user_of_a_wheel_is_not_told_to_edit_it(log):
    assert not re.search(r"(?i)\bport\b|add the source|link command|submodule|#include", fix(log))


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("cross-device-rename", "OSError: [Errno 18] Invalid cross-device link: 'a' -> 'b'"),
        ("extension-not-installed", "ModuleNotFoundError: No module named 'myops._C'"),
        ("noexec-mount", "OSError: /tmp/c/k.so: failed to map segment from shared object"),
        ("executable-stack", "OSError: a.so: cannot enable executable stack as shared object"),
        ("unsupported-gpu-arch", "RuntimeError: Attention only supports Ampere GPUs or newer."),
        ("framework-abi-mismatch", "OSError: Could not load this library: /v/libaudio.so"),
        ("removed-framework-api", "ImportError: cannot import name 'key' from 'triton.compiler'"),
        ("no-kernel-image", "RuntimeError: Triton Error [CUDA]: device kernel image is invalid"),
        ("python-abi-mismatch", "a.c:3:4: error: too few arguments to function '_PyLong_Bytes'"),
        ("python-abi-mismatch", "ImportError: a.so: undefined symbol: _PyGen_Send"),
        ("build-isolation", ISOLATED + "ModuleNotFoundError: No module named 'pkg_resources'"),
        ("vendor-sdk-mismatch", f"ImportError: {SITE}/a.so: undefined symbol: dnnl_sgemm"),
        (
            "stale-build-folder",
            "ninja: error: '/tmp/pip-build-env-x/torch/lib/libtorch.so', needed by 'a.so', missing",
        ),
        (
            "glibc-too-new",
            "/usr/include/bits/mathcalls.h(79): error: exception specification is incompatible "
            'with that of previous function "cospif"',
        ),
        (
            "vendor-sdk-mismatch",
            "k.hip:3:15: error: constexpr variable 'n' must be initialized by a constant expression"
            "\n    3 | constexpr int n = warpSize;",
        ),
    ],
)
def test_a_cause_is_not_taken_for_its_lookalike(kind, log):
    assert kinds(log) == [kind]


@pytest.mark.parametrize(
    "noise",
    [
        "No CUDA runtime is found, using CUDA_HOME='/opt/cuda'",
        "INFO 01-02 03:04:05 [probe.py:7] libamd_smi.so: cannot open shared object file",
        "E external/xla/cuda_dnn.cc:9] Unable to register cuDNN factory: one is registered",
        "(Worker pid=7) ERROR 01-02 03:04:05 [core.py:7] EngineCore failed to start.",
        "RuntimeError: Ninja build failed. Ninja output:",
        "RuntimeError: Sorry, gcc 9 or newer is nicer",
    ],
)
def test_notices_and_wrappers_neither_name_a_cause_nor_hide_one(noise):
    log = f"{noise}\nKeyError: 'decisive'\n"
    assert kinds(log) == ["unknown"]
    assert "KeyError: 'decisive'" in shown(log)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("next(iter([]))", "StopIteration"),
        ("class Odd(Exception): ...\nraise Odd('why')", "Odd: why"),
    ],
)
def test_an_exception_is_shown_whatever_its_name(code, words):
    assert words in shown(python(code, check=False).stderr)


def test_a_wrappers_line_comes_with_the_lines_before_it():
    assert "the licence has expired" in shown("the licence has expired\nmake: *** [all] Error 1\n")


def test_a_caught_import_failure_comes_before_the_missing_operator_that_follows():
    log = """
        WARNING 01-02 03:04:05 [ops.py:9] Import failed: _C.so: undefined symbol: _ZN3c104goneEv
        AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'
    """
    assert kinds(log)[0] == "framework-abi-mismatch"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("a.cu:9: undefined reference to `void k::fill<float>(float*)'", "template-stub=false"),
        ('a.cu(4): error: class "cudaDeviceProp" has no member "clockRate"', "GetAttribute"),
        ("ImportError: cannot import name 'cudart' from 'cuda'", "cuda-python<13"),
        (f"ImportError: {SITE}/a/_C.so: undefined symbol: _ZN3c104failERKSs", "for this torch"),
        (f"ImportError: {SITE}/flash_attn.so: undefined symbol: _ZN3c104failERKSs", "cxx11abiTRUE"),
    ],
)
def test_a_known_change_between_releases_gets_its_own_fix(log, words):
    assert words in fix(log)


def test_an_index_that_cannot_be_reached_is_not_blamed_on_the_wheel():
    error = "ERROR: No matching distribution found for myops\n"
    assert kinds(error) == ["no-matching-wheel"]
    assert kinds("WARNING: Retrying (Retry(total=0)) after a timeout\n" + error) == ["unknown"]


def test_uvs_environment_markers_are_not_taken_for_the_package():
    wanted = "myops{os_name == 'nt' or sys_platform == 'darwin'}==1.0"
    log = f"error: Because {wanted} has no wheels with a matching Python ABI tag"
    assert fix(log).startswith("`pip index versions myops`")
