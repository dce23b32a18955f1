"""The real loader is the oracle: each verdict is compared with a dlopen in a fresh process."""

import json
import os
import shutil
import sys

import pytest

from opforge.diagnose.abi.check import check
from support import cli, python, run
from support.abi import on_noexec_mount, shared_library

CALLER = "int dep(void); int use(void) { return dep(); }"
CALLEE = "int dep(void) { return 1; }"


def problems(library, *against, first=""):
    """What `check` finds, once the loader has agreed on whether there is anything to find."""
    verdict = check(library, against)
    code = f"import ctypes, sys\n{first}\nctypes.CDLL(sys.argv[1])"
    folders = [*(str(p) for p in against if p.is_dir()), os.environ.get("LD_LIBRARY_PATH", "")]
    loaded = python(
        code, library, check=False, env={"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    )
    assert (loaded.returncode == 0) == (not verdict.problems), (loaded.stderr, verdict)
    return verdict.problems


def kinds(library, *against, **options):
    return [problem.kind for problem in problems(library, *against, **options)]


def plugin(tmp_path, *flags, code=CALLER, language="c"):
    return shared_library(
        tmp_path / "plugin.so", code, f"-L{tmp_path}/lib", "-ldep", *flags, language=language
    )


@pytest.fixture
def dep(tmp_path):
    return shared_library(tmp_path / "lib/libdep.so", CALLEE)


def test_a_library_is_found_only_where_the_loader_looks(tmp_path, dep, monkeypatch):
    library = plugin(tmp_path)
    [problem] = problems(library)
    assert problem.kind == "missing-library" and "libdep.so" in problem.detail
    assert kinds(library, dep.parent) == []
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{dep.parent}")
    assert kinds(library) == []


@pytest.mark.parametrize(("tags", "inherited"), [("disable", True), ("enable", False)])
def test_rpath_is_inherited_and_runpath_is_not(tmp_path, tags, inherited):
    shared_library(tmp_path / "lib/libdeep.so", "int deep(void) { return 1; }")
    code = "int deep(void); int dep(void) { return deep(); }"
    shared_library(tmp_path / "lib/libdep.so", code, f"-L{tmp_path}/lib", "-ldeep")
    library = plugin(tmp_path, f"-Wl,--{tags}-new-dtags,-rpath,${{ORIGIN}}/lib")
    assert kinds(library) == ([] if inherited else ["missing-library"])


@pytest.mark.parametrize(("tags", "expected"), [("disable", []), ("enable", ["undefined-symbol"])])
def test_the_environment_beats_runpath_but_not_rpath(tmp_path, dep, monkeypatch, tags, expected):
    library = plugin(tmp_path, f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/lib")
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(shared_library(tmp_path / "bad/libdep.so", "").parent)
    )
    assert kinds(library) == expected


def test_an_undefined_symbol_comes_with_the_nearest_signature(tmp_path):
    def framework(*signatures):
        code = "namespace fw {" + "".join(f"int {s} {{ return 0; }}" for s in signatures) + "}"
        return shared_library(tmp_path / "lib/libdep.so", code, language="c++")

    framework("scale(float, long)")
    code = "namespace fw { int scale(float, long); } int use() { return fw::scale(1, 2); }"
    library = plugin(tmp_path, code=code, language="c++")
    [problem] = problems(
        library, framework("scale(char *)", "scale(float, long, bool)", "other(float, long)").parent
    )
    assert problem.kind == "undefined-symbol"
    assert "needs fw::scale(float, long);" in problem.detail
    assert problem.detail.endswith("is fw::scale(float, long, bool)")


@pytest.mark.parametrize("theirs", [0, 1])
def test_a_string_abi_mismatch_names_the_flag(tmp_path, theirs):
    head = "#include <string>\nint take(const std::string &); std::string give();\n"
    code = head + 'int take(const std::string &) { return 0; } std::string give() { return ""; }'
    shared_library(
        tmp_path / "lib/libdep.so", code, f"-D_GLIBCXX_USE_CXX11_ABI={theirs}", language="c++"
    )
    flags = (f"-D_GLIBCXX_USE_CXX11_ABI={1 - theirs}", "-Wl,--no-as-needed", "-ldep")
    library = plugin(
        tmp_path, *flags, code=head + "int use() { return take(give()); }", language="c++"
    )
    found = problems(library, tmp_path / "lib")
    assert [problem.kind for problem in found] == ["string-abi-mismatch"] * 2
    assert all(problem.fix.endswith(f"ABI={theirs}") for problem in found)


def versioned(path, soname, script, code=CALLEE):
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".map").write_text(script)
    flags = ("-nostdlib", f"-Wl,-soname,{soname},--version-script,{path.with_suffix('.map')}")
    return shared_library(path, code, *flags)


@pytest.mark.parametrize(
    ("soname", "version", "kind"),
    [
        ("libc.so.6", "GLIBC_2.99", "glibc-too-old"),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", "libstdcxx-too-old"),
    ],
)
def test_a_binary_from_a_newer_system_is_refused(tmp_path, soname, version, kind):
    future = versioned(tmp_path / "future/lib.so", soname, f"{version} {{ dep; }};")
    [problem] = problems(shared_library(tmp_path / "plugin.so", CALLER, "-nostdlib", future))
    assert problem.kind == kind
    assert f"needs {version}" in problem.detail and f"goes up to {version[:-2]}" in problem.detail


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("V2 { dep; };", []),
        ("V1 { dep; };", ["missing-version"]),
        ("V1 { dep; }; V2 {} V1;", ["undefined-symbol"]),
    ],
)
def test_symbols_are_matched_by_version(tmp_path, script, expected):
    versioned(tmp_path / "lib/libdep.so", "libdep.so", "V2 { dep; };")
    library = plugin(tmp_path)
    assert (
        kinds(library, versioned(tmp_path / "lib/libdep.so", "libdep.so", script).parent)
        == expected
    )


def for_another_processor(path):
    data = bytearray(path.read_bytes())
    data[18] = 183 if data[18] == 62 else 62  # e_machine: aarch64 and x86-64.
    path.write_bytes(data)
    return path


def test_the_wrong_processor_is_told_for_the_binary_and_for_its_libraries(tmp_path, dep):
    library = plugin(tmp_path)
    good = shutil.copytree(dep.parent, tmp_path / "good")
    assert kinds(for_another_processor(dep)) == ["wrong-processor"]
    assert kinds(library, dep.parent) == ["wrong-processor"]
    assert kinds(library, dep.parent, good) == []


def test_a_damaged_library_stops_the_search(tmp_path, dep):
    library = plugin(tmp_path)
    good = shutil.copytree(dep.parent, tmp_path / "good")
    dep.write_text("INPUT(libdep.so.1)" * 10)
    [problem] = problems(library, dep.parent, good)
    assert "not an ELF file" in problem.detail


@pytest.mark.parametrize(
    ("code", "flags", "expected"),
    [
        ("__attribute__((weak)) int dep(void); int use(void) { return dep(); }", [], []),
        ("void *PyLong_FromLong(long); void *use(void) { return PyLong_FromLong(1); }", [], []),
        ("int use;", ["-Wl,-u,never_used"], []),
        ("extern __thread int gone; int use(void) { return gone; }", [], ["undefined-symbol"]),
        (CALLER, ["-Wl,--hash-style=sysv", "-s"], ["undefined-symbol"]),
        (CALLER, ["-fvisibility=hidden"], ["undefined-symbol"]),
    ],
)
def test_only_symbols_that_the_loader_needs_count(tmp_path, code, flags, expected):
    assert kinds(shared_library(tmp_path / "plugin.so", code, *flags)) == expected


def test_a_symbol_in_an_unlinked_library_needs_that_loaded_globally(tmp_path, dep):
    library = shared_library(tmp_path / "plugin.so", CALLER)
    [problem] = problems(library, dep.parent)
    assert f"which is in {dep}" in problem.detail
    assert kinds(library, dep, first=f"ctypes.CDLL({str(dep)!r}, ctypes.RTLD_GLOBAL)") == []


def test_a_program_is_checked_without_python(tmp_path, dep):
    program = tmp_path / "program"
    code = "int dep(void); int main(void) { return dep() - 1; }"
    run(
        "gcc",
        "-x",
        "c",
        "-",
        "-o",
        program,
        f"-L{dep.parent}",
        "-ldep",
        "-Wl,-rpath,$ORIGIN/lib",
        input=code,
    )
    assert check(program).problems == [] and run(program).returncode == 0
    dep.unlink()
    assert (
        check(program).problems[0].kind == "missing-library"
        and run(program, check=False).returncode
    )


def test_an_installed_framework_is_searched_but_not_imported(tmp_path):
    dep = shared_library(tmp_path / "mindspore/lib/libdep.so", CALLEE, "-Wl,-soname,libdep.so")
    (tmp_path / "mindspore/__init__.py").write_text("raise SystemExit('imported')")
    library = shared_library(tmp_path / "plugin.so", CALLER, dep)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    report = json.loads(cli("abi", "check", library, "--json", env={"PYTHONPATH": path}).stdout)
    assert report["ok"] and report["libraries"]["libdep.so"] == str(dep)
    assert "through mindspore" in report["notes"][0]


def test_a_frameworks_copy_of_a_system_library_counts_only_with_the_framework(
    tmp_path, monkeypatch
):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu/__init__.py").touch()
    shared_library(tmp_path / "torch_npu/libresolv.so.2", "")
    own = shared_library(tmp_path / "torch_npu/libown.so", "", "-Wl,-soname,libown.so")
    monkeypatch.syspath_prepend(tmp_path)
    for extra, from_framework in (((), False), ((own,), True)):
        library = shared_library(tmp_path / "a.so", "", "-Wl,--no-as-needed", "-lresolv", *extra)
        assert ("torch_npu" in check(library).libraries["libresolv.so.2"]) == from_framework


def test_the_binary_is_never_loaded(tmp_path):
    code = f'__attribute__((constructor)) void start(void) {{ creat("{tmp_path}/ran", 0600); }}'
    library = shared_library(tmp_path / "plugin.so", f"#include <fcntl.h>\n{code}")
    assert cli("abi", "check", library).stdout.startswith("ok:")
    assert not (tmp_path / "ran").exists()
    assert kinds(library) == [] and (tmp_path / "ran").exists()


def test_the_command_fails_for_a_problem(tmp_path):
    done = cli("abi", "check", shared_library(tmp_path / "a.so", CALLER), "--json", check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    assert report["problems"][0]["kind"] == "undefined-symbol"
    assert "needs dep" in report["problems"][0]["detail"]


def thread_local(size, model="initial-exec", more=""):
    attributes = f'__attribute__((tls_model("{model}"){more}))'
    return f"__thread char block[{size}] {attributes}; int dep(void) {{ return block[0]; }}"


@pytest.mark.parametrize(
    ("code", "flags", "expected"),
    [
        (thread_local(1500), [], []),
        (thread_local(1800), [], ["static-tls"]),
        ("static " + thread_local(1800), [], ["static-tls"]),
        (thread_local(8, more=", aligned(256)"), [], ["static-tls"]),
        (thread_local(65536, "global-dynamic"), [], []),
        (CALLEE, ["-Wl,-z,nodlopen"], ["needs-preload"]),
        (CALLEE, ["-fsanitize=address"], ["needs-preload"]),
        (CALLEE, ["-fsanitize=thread"], ["needs-preload"]),
        (CALLEE, ["-fsanitize=undefined"], []),
    ],
)
def test_what_dlopen_refuses_is_refused_in_a_dependency_too(tmp_path, code, flags, expected):
    dep = shared_library(tmp_path / "lib/libdep.so", code, "-Wl,--no-as-needed", *flags)
    assert kinds(dep) == expected
    assert kinds(plugin(tmp_path), dep.parent) == expected


@pytest.mark.parametrize("variable", ["LD_PRELOAD", "GLIBC_TUNABLES"])
def test_static_tls_fits_when_room_is_made_at_the_start(tmp_path, monkeypatch, variable):
    library = shared_library(tmp_path / "a.so", thread_local(4000))
    tunable = "glibc.rtld.optional_static_tls=4000"
    monkeypatch.setenv(variable, str(library) if variable == "LD_PRELOAD" else tunable)
    assert kinds(library) == []


def test_a_program_or_another_systems_library_is_no_dependency(tmp_path, dep):
    library = plugin(tmp_path)
    dep.write_bytes(dep.read_bytes()[:7] + b"\x09" + dep.read_bytes()[8:])  # FreeBSD.
    assert kinds(library, dep.parent) == ["not-loadable"]
    run("gcc", "-xc", "-", "-pie", "-rdynamic", "-o", dep, input=CALLEE + "int main(void) {}")
    assert kinds(library, dep.parent) == ["not-loadable"]


def test_an_executable_stack_is_refused_from_glibc_2_41(tmp_path, monkeypatch):
    library = shared_library(tmp_path / "a.so", CALLEE, "-Wl,-z,execstack")
    problems(library)
    for version, expected in (("2.40", []), ("2.41", ["executable-stack"])):
        monkeypatch.setattr("platform.libc_ver", lambda version=version: ("glibc", version))
        assert [problem.kind for problem in check(library).problems] == expected


def test_a_frameworks_library_is_bound_among_what_its_import_loads(tmp_path):
    package = tmp_path / "framework"
    supplier = shared_library(package / "lib/libsupplier.so", CALLEE)
    needy = shared_library(package / "lib/libneedy.so", CALLER)
    module = package / "_core.cpython-311-x86_64-linux-gnu.so"
    shared_library(module, "", "-Wl,--no-as-needed", needy, supplier)
    (package / "__init__.py").touch()
    first = f"ctypes.CDLL({str(module)!r})"
    linked = shared_library(tmp_path / "a.so", "", "-Wl,--no-as-needed", needy)
    assert kinds(linked, package, first=first) == []
    unlinked = shared_library(tmp_path / "b.so", CALLER, "-Wl,--no-as-needed", needy)
    assert kinds(unlinked, package, first=first) == ["undefined-symbol"]


def test_a_noexec_mount_is_named_by_check_and_by_explain(tmp_path, dep):
    script = """
        cp "$1" .
        "$PYTHON" -m opforge abi check libdep.so
        "$PYTHON" -c 'import ctypes; ctypes.CDLL("./libdep.so")' 2> log
        "$PYTHON" -m opforge explain log
    """
    printed = on_noexec_mount(tmp_path / "mount", script, dep).stdout
    assert f"noexec-mount: libdep.so is on {tmp_path}/mount, which is mounted noexec" in printed
    assert "1. noexec-mount" in printed


@pytest.mark.slow
def test_a_cache_on_a_noexec_mount_is_named_by_doctor_and_by_a_call(tmp_path):
    script = """
        export OPFORGE_CACHE_DIR="$PWD/cache"
        "$PYTHON" -m opforge doctor
        "$PYTHON" -c 'import torch, opforge.ops; opforge.ops.swiglu(torch.ones(4), torch.ones(4))'
    """
    done = on_noexec_mount(tmp_path / "mount", script)
    assert f"cannot load: {tmp_path}/mount is mounted noexec" in done.stdout
    assert f"found: {tmp_path}/mount is mounted noexec" in done.stderr
