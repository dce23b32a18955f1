import shlex

import pytest

from opforge.binaries.demangle import demangle
from opforge.explain.render import as_json
from opforge.explain.summary import summarize_failure
from support.explain import counts, explained, kinds, mixed_source_log, shown


def test_a_mixed_ascend_source_has_two_causes_and_neither_is_the_users():
    log = mixed_source_log()
    assert counts(log) == [("vendor-sdk-mismatch", 3), ("half-operator-ambiguity", 4)]
    collision, half = explained(log).causes
    assert "Overloads of Prepare collide inside CANN's own matmul headers" in collision.summary
    assert "__gm__" in collision.summary
    assert "newer CANN than 8.2.RC1" in collision.fix
    assert "Keep torch's headers away from the device compiler: split glue.cpp" in half.fix
    text = shown(log)
    assert text.startswith("7 errors, 2 causes. None of the errors is in your own code.")
    assert "included from /src/scale/kernel.h:4" in text
    assert len(text.splitlines()) <= 30


def test_an_error_of_the_users_among_them_is_a_cause_of_its_own():
    log = mixed_source_log(extra="/src/scale/glue.cpp:40:3: error: unknown type name 'flaot'")
    assert counts(log)[2:] == [("unknown", 1)]
    assert [cause.own_code for cause in explained(log).causes] == [False, False, True]
    assert "your own code" not in shown(log)


def test_the_same_collision_in_the_users_headers_is_not_blamed_on_cann():
    log = mixed_source_log(root="/src/scale").replace("tikcpp", "mine")
    assert "vendor-sdk-mismatch" not in kinds(log)


def test_a_declaration_of_the_users_that_collides_with_canns_is_not_blamed_on_cann():
    log = """
        In file included from /src/k.cpp:9:
        /usr/local/Ascend/ascend-toolkit/latest/include/a.h:5:6: error: redefinition of 'Add'
        /src/k.cpp:3:6: note: previous definition is here
    """
    assert kinds(log) == ["unknown"]
    assert "your own code" not in shown(log)


def test_independent_failures_keep_the_logs_order():
    log = """
        a.cc:1:10: fatal error: cudnn.h: No such file or directory
        compilation terminated.
        b.cc:7:3: error: 'x' was not declared in this scope
        b.cc:9:1: error: expected ';' before '}' token
        c.cc:1:10: fatal error: cudnn.h: No such file or directory
        d.cc:1:10: fatal error: mpi.h: No such file or directory
        ninja: build stopped: subcommand failed.
    """
    assert counts(log) == [("missing-header", 2), ("unknown", 2), ("missing-header", 1)]


def test_errors_before_the_line_that_names_their_cause_fold_into_it():
    log = """
        In file included from /v/torch/include/ATen/ATen.h:7,
                         from op.cpp:5:
        /v/torch/include/c10/util/Map.h:20:4: error: 'x' has incomplete type
        /v/torch/include/c10/util/C++17.h:27:2: error: #error You need C++17 to compile PyTorch
        op.cpp:9:8: error: 'optional' in namespace 'std' does not name a template type
    """
    assert counts(log) == [("cxx-standard-too-low", 3)]


def test_a_standard_that_an_old_compiler_lacks_is_not_a_second_cause():
    log = """
        op.h:13:2: error: #error "You're trying to build PyTorch with a too old version of GCC."
        op.h:24:2: error: #error You need C++14 to compile PyTorch
    """
    assert counts(log) == [("host-compiler-too-old", 2)]


def test_a_probe_that_always_fails_does_not_come_before_the_real_cause():
    log = """
        [INFO] [real_accelerator.py:203] Setting ds_accelerator to cuda (DeepSpeed)
        /usr/bin/ld: cannot find -laio: No such file or directory
        collect2: error: ld returned 1 exit status
        nvcc fatal   : Unsupported gpu architecture 'compute_90'
    """
    assert kinds(log) == ["unsupported-gpu-arch"]


def test_a_warning_is_not_taken_for_the_cause_of_another_failure():
    warning = "setup.py:95: UserWarning: mamba was requested, but nvcc was not found.\n"
    assert kinds(warning) == []
    assert kinds(warning + "KeyError: 'version'\n") == ["unknown"]


def test_a_header_under_an_empty_vendored_folder_is_a_missing_submodule():
    error = "a.cc:1:10: fatal error: fmt/core.h: No such file or directory\n"
    assert kinds("c++ -I/src/third_party/fmt/include -c a.cc\n" + error) == ["submodule-missing"]
    assert kinds("c++ -I/src/third_party/cub -c a.cc\n" + error) == ["missing-header"]


def test_without_a_rule_the_first_real_error_is_shown():
    log = """
        fatal: not a git repository (or any of the parent directories): .git
        FAILED: a.o
        g++ -Werror=return-type -c error.cc
        error.cc:3:5: error: 'y' was not declared in this scope
        ninja: build stopped: subcommand failed.
    """
    (cause,) = explained(log).causes
    assert (cause.kind, cause.count) == ("unknown", 1)
    assert cause.evidence == ["error.cc:3:5: error: 'y' was not declared in this scope"]


def test_a_log_cut_down_to_its_last_words_is_still_a_failure():
    (cause,) = explained("ninja: build stopped: subcommand failed.\n").causes
    assert cause.kind == "unknown"


@pytest.mark.parametrize(
    "log",
    [
        "-- Looking for pthread_create - not found\n-- Performing Test HAS_X - Failed\n",
        "-- Could NOT find CUDNN (missing: CUDNN_LIBRARY_PATH)\n-- Configuring done\n",
        "-- Could NOT find CUDA (missing: CUDA_TOOLKIT_ROOT_DIR)\n",
        "[1/2] g++ -Werror -Wno-error=unused -c error.cc -o error.o\n0 errors, 0 failed\n",
        "copying pkg/errors.py -> build/lib/pkg\nbyte-compiling fatal_error.py\n",
        "a.cc:3:5: warning: 'AT_CHECK' is old\n    3 |   puts(\"error: Permission denied\");\n",
        'a.cc:3:5: warning: unused result\n  puts("error: No space left on device");\n  ^~~~\n',
        'a.cu(3): warning #177-D: variable "error" was declared but never referenced\n',
        "UserWarning: The detected CUDA version (12.4) has a minor version mismatch with it\n",
        "No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'\n",
        "sh: 1: nvcc: not found\nSuccessfully installed myops-1.0\n",
        "ERROR: pip's dependency resolver does not currently take into account all the packages\n",
        "make: [Makefile:9: clean] Error 1 (ignored)\n",
        "Build succeeded.\n    0 Warning(s)\n    0 Error(s)\n",
        "tests/test_a.py::test_error_message PASSED\n=== 3 passed, 1 xfailed ===\n",
        "Building PyTorch requires C++17, which this compiler has.\n",
    ],
)
def test_a_clean_log_has_no_causes(log):
    assert explained(log).causes == []
    assert shown(log + "Successfully installed myops-1.0\n") == "No errors found."


def test_a_log_with_no_error_and_no_success_shows_its_last_complaint_and_its_end():
    steps = [f"step {n}" for n in range(9)]
    log = "\n".join(["could not reach the licence server", *steps, "", "#7 1.5 giving up", ""])
    suspects = ["could not reach the licence server", "step 7", "step 8", "giving up"]
    document = as_json(explained(log))
    assert document == {"errors": 0, "causes": [], "caveats": [], "suspects": suspects}
    assert shown(log).startswith("No line is recognised as an error")
    assert [line.strip() for line in shown(log).splitlines()[2:]] == suspects


def test_an_empty_log_is_not_taken_for_a_clean_one():
    assert explained("").causes == []
    assert "the log is empty" in shown("")


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("missing-header", "a.cpp(3): fatal error C1083: Cannot open include file: 'cudnn.h'"),
        ("missing-header", 'a.cu(3): catastrophic error: cannot open source file "nccl.h"'),
        ("missing-header", "a.cc:3:10: 致命错误\uff1anccl.h\uff1a没有那个文件或目录"),
        ("compiler-oom", "a.cpp(9): fatal error C1060: compiler is out of heap space"),
        ("compiler-oom", "clang++: error: unable to execute command: Killed"),
        ("compiler-not-found", "error: Microsoft Visual C++ 14.0 or greater is required."),
        ("removed-framework-api", "a.cpp(9): error C3861: 'AT_CHECK': identifier not found"),
        ("vendor-sdk-mismatch", "a.cc:9:3: error: 'ncclConfig_t' was not declared in this scope"),
        ("cann-env-not-set", "/bin/sh: 1: bisheng: not found"),
        ("missing-link-library", "ld: library not found for -lomp"),
        ("own-symbol-not-linked", 'a.obj : error LNK2019: unresolved external symbol run'),
    ],
)  # fmt: skip
def test_wordings_of_tools_that_cannot_run_here(kind, line):
    assert kinds(line) == [kind]


def test_a_path_from_the_log_stays_one_word_in_a_suggested_command():
    path = "/opt/my libs/$(touch x); y"
    (cause,) = explained(f"PermissionError: [Errno 13] Permission denied: '{path}'").causes
    assert f"ls -ld {shlex.quote(path)}" in cause.fix


def test_a_build_failure_keeps_the_first_error_whole_and_stays_short():
    first = f"/src/{'deep/' * 150}cpu.cc:3:10: fatal error: mpi.h: No such file or directory"
    quote = "    3 | #include <mpi.h>\n      |          ^~~~~~~"
    summary = summarize_failure(f"{first}\n{quote}\n" + "b.cc:1:1: error: more\n" * 500)
    assert summary.startswith(f"{first}\n{quote}\n")
    assert "libopenmpi-dev" in summary
    assert len(summary.splitlines()) <= 20


def test_a_build_failure_without_an_error_line_shows_what_there_is():
    assert summarize_failure("g++ ended with status 3") == "g++ ended with status 3"


@pytest.mark.parametrize("symbol", ["main", "i", "_Z", "_ZN3c10", "_Z1f" + "P" * 5000 + "i"])
def test_what_cannot_be_demangled_is_left_alone(symbol):
    assert demangle(symbol) == symbol


def test_a_symbol_that_would_expand_enormously_is_left_alone():
    symbol = "_Z1f1AIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJK")
    assert demangle(symbol[:30]).startswith("f(A<int, int>, A<A<int, int>, A<int, int>")
    assert len(demangle(symbol)) == len(symbol)


def test_a_symbols_version_survives_demangling():
    assert demangle("_ZN3c104warnEv@LIB_1") == "c10::warn()@LIB_1"
