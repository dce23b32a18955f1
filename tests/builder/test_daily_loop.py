"""The editor, the debugger, the sanitizers and the compiler's warnings, each with the real tool."""

import json
import re
import shutil
import sys

import pytest

from opforge import platforms
from opforge.project.model import open_project
from opforge.runtime.libraries import find_library
from support import cli, edit, run, write
from support.building import KERNEL, answering, configure, needs_nvcc

OPERATOR = "src/myops/scale_add"


def clangd_errors(source):
    assert shutil.which("clangd-22"), "run .ci/install/editor.sh"
    done = run("clangd-22", f"--check={source}", "--check-locations=false", check=False)
    errors = re.findall(r"^E\[[\d:.]+\] (.*)", done.stderr, re.MULTILINE)
    assert bool(errors) == bool(done.returncode), done.stderr
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "name"), [("cpu", "cpu.cc"), pytest.param("cuda", "gpu.cu", marks=needs_nvcc)]
)
def test_clangd_understands_a_kernel(scaffold, tmp_path, platform, name):
    project = scaffold.rename(tmp_path / "my ops")
    source = project / OPERATOR / name
    write(project, {"include/factor.h": "#define FACTOR BY_FLAG"})
    flags = ["-D", "BY_FLAG=2", *["--use_fast_math", "-Xptxas", "-v"] * (platform == "cuda")]
    configure(project, include=["include"], flags=flags)
    edit(source, "template <typename T>\nstruct", "#include <factor.h>\ntemplate <class T>\nstruct")
    edit(source, "args.alpha", "args.beta * FACTOR")

    # The kernel does not compile, which is when an editor is of most use.
    never = {"OPFORGE_BUILD": "never"}
    cli("build", project, "--compile-commands", "--platform", platform, env=never, check=False)

    (error,) = clangd_errors(source)
    assert "no member named 'beta' in 'Args'" in error


def test_the_editors_header_follows_the_contract_and_other_entries_stay(scaffold):
    theirs = {"directory": str(scaffold), "file": "old.c", "command": "cc -c old.c"}
    files = {"old.c": "", f"{OPERATOR}/part.cc": "", f"{OPERATOR}/build.toml": 'sources = ["*.cc"]'}
    write(answering(scaffold, answer="1"), {**files, "compile_commands.json": json.dumps([theirs])})
    for _ in range(2):
        cli("build", scaffold, "--compile-commands", "--platform=cpu")
    kept, *ours = json.loads((scaffold / "compile_commands.json").read_text())
    assert kept == theirs
    assert [each["file"] for each in ours] == [
        str(scaffold / OPERATOR / name) for name in ("cpu.cc", "part.cc")
    ]

    edit(scaffold / OPERATOR / "op.py", "= 1.0", "= 1.0, beta: int = 0")
    find_library(open_project(scaffold).operator("scale_add"), platforms.get("cpu"), None)

    *command, _, _ = ours[0]["arguments"]
    assert "int64_t beta;" in run(*command, "-E", "-xc++", "-", input='#include "op.h"').stdout


CALL = """
import ctypes, sys
from opforge import platforms
from opforge.project.model import open_project
from opforge.runtime.libraries import find_library
folder = open_project(sys.argv[1]).operator("scale_add")
ctypes.CDLL(find_library(folder, platforms.get("cpu"), None)).opforge_kernel()
"""


@pytest.mark.slow
def test_gdb_stops_at_a_full_path_and_lists_the_source(scaffold, tmp_path, capfd):
    project = scaffold.rename(tmp_path / "my $ops")
    header, part = project / "include/twice.h", project / OPERATOR / "part.cc"
    files = {
        header: "inline int twice(int value) {\n  return 2 * value;  // In the header.\n}",
        part: "#include <twice.h>\nint part() {\n  int local = 21;\n  return twice(local);\n}",
    }
    write(answering(project, "int part();", "part()"), files)
    configure(project, include=["include"], flags=["-O2"], sources=[str(part)])
    cli("build", project, "--debug", "--platform=cpu")

    steps = ["set breakpoint pending on", f"break '{part}':4", f"break '{header}':2"]
    steps += ["run", "print local", "continue", "list"]
    options = (word for step in steps for word in ("-ex", step))
    debugged = run("gdb", "-nx", "-batch", *options, "--args", sys.executable, "-c", CALL, project)

    assert f"part () at {part}:4" in debugged.stdout and "$1 = 21" in debugged.stdout
    assert f"twice (value=21) at {header}:2" in debugged.stdout
    assert "// In the header." in debugged.stdout
    assert "is a slow debug build, until you run: opforge build" in debugged.stderr


def test_calls_run_the_debug_build_until_the_next_plain_one(scaffold):
    folder = open_project(answering(scaffold, answer="1")).operator("scale_add")
    for flags in (["--debug"], []):
        (target,) = json.loads(cli("build", scaffold, "--platform=cpu", "--json", *flags).stdout)[
            "targets"
        ]
        library = find_library(folder, platforms.get("cpu"), None)
        assert str(library) == target["path"]
        assert (b".debug_line" in library.read_bytes()) == bool(flags)


@needs_nvcc
def test_a_cuda_debug_build_names_its_source(scaffold):
    source = f"{OPERATOR}/gpu.cu"
    answering(scaffold, "__global__ void work(int* out) { *out = 1; }", "1", source)

    done = cli("build", scaffold, "--platform=cuda", "--arch=sm_90", "--debug", "--json")

    (target,) = json.loads(done.stdout)["targets"]
    assert target["warnings"] == ""
    listed = run("gdb", "-nx", "-batch", "-ex", f"list '{scaffold / source}':1", target["path"])
    assert "__global__ void work" in listed.stdout


@pytest.mark.slow
def test_the_sanitizer_finds_a_read_past_the_end(scaffold, device):
    """The value is never used, so comparing results could not show it."""
    source = scaffold / OPERATOR / {"cpu": "cpu.cc", "cuda": "gpu.cu"}[device]
    stray = "{ volatile char unused = *reinterpret_cast<const volatile char*>(x + i + 1); "
    edit(source, "out[i] = alpha * x[i] + y[i];", stray + "out[i] = alpha * x[i] + y[i]; }")
    edit(source, ", half, bfloat16, double)", ")")
    (scaffold / OPERATOR / "reference.py").unlink()
    line = source.read_text().partition(stray)[0].count("\n") + 1

    done = cli("verify", scaffold, "--sanitize", "--device", device, "--json", check=False)

    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, result["impl"], result["ok"]) == (1, f"vendor.{device}", False)
    assert re.search("READ of size 1|Invalid __global__ read of size 1", result["detail"])
    assert f"{source.name}:{line}" in result["detail"]


def test_a_sanitizer_that_is_absent_is_an_error(scaffold, tmp_path):
    done = cli("verify", scaffold, "--sanitize", "--device=cpu", env={"CXX": "absent"}, check=False)

    assert done.returncode == 1 and "cannot run a sanitizer on cpu" in done.stderr


def test_the_users_warnings_are_shown_with_their_real_path(scaffold, capfd):
    unused = "\n".join(f"void f{n}() {{ int unused{n}; }}" for n in range(40))
    configure(answering(scaffold, unused, "1"), flags=["-Wall"])

    done = cli("build", scaffold, "--platform=cpu")

    assert done.stderr.splitlines()[1] == f"{scaffold / KERNEL}: In function 'void f0()':"
    assert f"{scaffold / KERNEL}:2:17: warning: unused variable 'unused1'" in done.stderr
    log = re.search(r"\.\.\. and \d+ more lines, in (.*)", done.stderr)[1]
    assert "unused39" not in done.stderr and "unused39" in run("cat", log).stdout

    answering(scaffold, "void f() { int on_first_use; }", "1")
    find_library(open_project(scaffold).operator("scale_add"), platforms.get("cpu"), None)
    assert "unused variable 'on_first_use'" in capfd.readouterr().err


def test_warnings_from_the_compilers_own_headers_are_not(scaffold):
    code = """
        #include <opforge/simd.h>
        #ifdef __x86_64__
        __attribute__((target("avx512f"))) float sum(__m512 x) { return _mm512_reduce_add_ps(x); }
        #endif
    """
    write(
        scaffold, {KERNEL: code + 'extern "C" const OpforgeKernel* opforge_kernel() { return 0; }'}
    )
    configure(scaffold, flags=["-Wall", "-Wextra"])

    assert "warning" not in cli("build", scaffold, "--platform=cpu").stderr


def test_advice_for_a_flag_that_the_linker_needs_names_its_setting(scaffold):
    answering(scaffold, "long* volatile place;", "*place")
    configure(scaffold, flags=["-fsanitize=address"])

    refused = cli("build", scaffold, "--platform=cpu", check=False)

    assert "Add -fsanitize=address to `link-flags`" in refused.stderr
