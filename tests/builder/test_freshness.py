"""Whatever the compiler or linker read, or would now read instead, is part of freshness."""

import os
import shutil

import pytest

from support import run, write
from support.building import answer, answering, build, configure, native, wrapper

LINKERS = [name for name in ("bfd", "gold", "lld") if shutil.which(f"ld.{name}")]


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "else where").mkdir()
    return tmp_path / "else where"


def gives(value):
    return f"int k() {{ return {value}; }}"


def follows(project, change):
    """Each change must take a build, and give its number. After that the library is cached."""
    for value in (1, 2):
        change(value)
        assert build(project).status == "built"
        assert build(project).status == "cached"
        assert answer(project) == value


@pytest.mark.parametrize("linker", LINKERS)
@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("libk.a", ["{}/libk.a"]),
        ("k.o", ["{}/k.o"]),
        ("libk.a", ["-L{}", "-lk"]),
        ("libk.a", ["-Wl,--whole-archive,{}/libk.a,--no-whole-archive"]),
        ("libk.a", ["@{}/flags"]),
        ("libk.a", ["-L{}", "-lscript"]),
    ],
)
def test_what_is_linked_counts(scaffold, outside, linker, file, flags):
    write(outside, {"flags": f'"{outside}/libk.a"', "libscript.so": "INPUT(-lk)"})
    configure(scaffold, link_flags=[f"-fuse-ld={linker}", *(f.format(outside) for f in flags)])
    answering(scaffold, "int k();", "k()")

    follows(scaffold, lambda value: native(outside / file, gives(value)))


@pytest.mark.parametrize("linker", LINKERS)
def test_a_thin_archives_members_count(scaffold, outside, linker):
    run("ar", "rcsT", outside / "libk.a", native(outside / "k.o", gives(0)))
    configure(scaffold, link_flags=[f"-fuse-ld={linker}", f"{outside}/libk.a"])
    answering(scaffold, "int k();", "k()")

    follows(scaffold, lambda value: native(outside / "k.o", gives(value)))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["{}/inner"], "k = k{};"),
        (["-L{}", "-linner"], "k = k{};"),
        (["-L{}", "{}/outer.ld"], "k = k{};"),
        (["-Wl,@{}/inner"], "--defsym=k=k{}"),
        (["@{}/outer.rsp"], "-Wl,--defsym=k=k{}"),
    ],
)
def test_linker_scripts_and_response_files_count(scaffold, outside, flags, text):
    write(outside, {"outer.ld": "INCLUDE inner", "outer.rsp": f'"@{outside}/inner"'})
    (outside / "libinner.so").symlink_to("inner")
    configure(scaffold, link_flags=[flag.format(outside) for flag in flags])
    prelude = 'extern "C" { int k(); int k1() { return 1; } int k2() { return 2; } }'
    answering(scaffold, prelude, "k()")

    follows(scaffold, lambda value: write(outside, {"inner": text.format(value)}))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["-include", "{}/file"], "#define ANSWER {}"),
        (["-imacros{}/file"], "#define ANSWER {}"),
        (["@{}/file"], "-DANSWER={}"),
        (["-specs={}/file"], "*cpp:\n+ -DANSWER={}\n"),
    ],
)
def test_files_in_the_compilers_flags_count(scaffold, outside, flags, text):
    configure(answering(scaffold), flags=[flag.format(outside) for flag in flags])

    follows(scaffold, lambda value: write(outside, {"file": text.format(value)}))


@pytest.mark.parametrize("how", ["include", "-I", "-isystem", "response", "CXX", "CPATH"])
def test_a_header_that_now_comes_first_counts(scaffold, outside, monkeypatch, how):
    # The folders that come first are empty, or do not even exist yet.
    folders = [str(outside / name) for name in ("2", "1", "0")]
    write(outside, {"0/deep/k.h": "#define ANSWER 0"})
    flags = [f"-I{folder}" for folder in folders]
    if how == "include":
        list(map(os.mkdir, folders[:2]))
        configure(scaffold, include=folders)
    elif how in ("-I", "-isystem"):
        configure(scaffold, flags=[word for folder in folders for word in (how, folder)])
    elif how == "response":
        write(outside, {"flags": " ".join(map(repr, flags))})
        configure(scaffold, flags=[f"@{outside}/flags"])
    elif how == "CXX":
        script = f'exec c++ {" ".join(map(repr, flags))} "$@"'
        monkeypatch.setenv("CXX", str(wrapper(outside, script)))
    else:
        monkeypatch.setenv("CPATH", ":".join(folders))
    assert answer(answering(scaffold, "#include <deep/k.h>")) == 0

    follows(scaffold, lambda n: write(outside, {f"{n}/deep/k.h": f"#define ANSWER {n}"}))


def test_a_header_beside_its_includer_or_over_the_systems_counts(scaffold):
    write(
        scaffold,
        {"include/sub/a.h": '#include "errno.h"\n#ifndef ANSWER\n#define ANSWER 0\n#endif'},
    )
    configure(answering(scaffold, "#include <sub/a.h>"), include=["include"])
    assert answer(scaffold) == 0

    places = {1: "include/errno.h", 2: "include/sub/errno.h"}
    follows(scaffold, lambda value: write(scaffold, {places[value]: f"#define ANSWER {value}"}))


def test_a_header_that_is_only_asked_after_counts(scaffold):
    prelude = '#if __has_include("tuned.h")\n#define ANSWER 1\n#else\n#define ANSWER 2\n#endif'
    header = scaffold / "src/myops/scale_add/tuned.h"
    assert answer(answering(scaffold, prelude)) == 2

    follows(scaffold, lambda value: header.touch() if value == 1 else header.unlink())


@pytest.mark.parametrize("how", ["library-dirs", "-L", "LIBRARY_PATH"])
def test_a_library_that_now_comes_first_counts(scaffold, outside, monkeypatch, how):
    folders = [str(outside / name) for name in ("2", "1", "0")]
    native(outside / "0/libk.a", gives(0))
    if how == "library-dirs":
        list(map(os.mkdir, folders[:2]))
        configure(scaffold, library_dirs=folders, libraries=["k"])
    elif how == "-L":
        configure(scaffold, link_flags=[*(f"-L{folder}" for folder in folders), "-lk"])
    else:
        monkeypatch.setenv("LIBRARY_PATH", ":".join(folders))
        configure(scaffold, libraries=["k"])
    assert answer(answering(scaffold, "int k();", "k()")) == 0

    follows(scaffold, lambda value: native(outside / f"{value}/libk.a", gives(value)))


def test_the_search_path_itself_counts(scaffold, outside, monkeypatch):
    write(outside, {f"{value}/k.h": f"#define ANSWER {value}" for value in (1, 2)})
    answering(scaffold, "#include <k.h>")

    follows(scaffold, lambda value: monkeypatch.setenv("CPATH", f"{outside}/{value}"))


@pytest.mark.parametrize("named", ["by its path", "on PATH"])
def test_the_compiler_behind_a_wrapper_counts(scaffold, outside, tmp_path, monkeypatch, named):
    real = outside / "my-g++"
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    word = real if named == "by its path" else real.name
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, f'exec "{word}" "$@"')))
    prelude = 'extern "C" { int k(); int k1() { return 1; } int k2() { return 2; } }'
    answering(scaffold, prelude, "k()")

    def upgrade(value):
        wrapper(outside, f'exec c++ -Wl,--defsym=k=k{value} "$@"').rename(real)

    follows(scaffold, upgrade)


def test_ccache_notices_the_compiler_behind_a_wrapper(scaffold, outside, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, f'exec "{outside}/my compiler" "$@"')))
    answering(scaffold, "struct S { char a; int b; };", "sizeof(S)")
    for packing, size in ((1, 5), (2, 6)):  # The preprocessed source is the same.
        wrapper(outside, f'exec c++ -fpack-struct={packing} "$@"')
        assert answer(scaffold) == size


def test_a_linker_that_now_comes_first_counts(scaffold, outside, monkeypatch):
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    assert answer(answering(scaffold, answer="1")) == 1
    wrapper(outside, f'exec {shutil.which("ld")} "$@"').rename(outside / "ld")

    assert [build(scaffold).status for _ in range(2)] == ["built", "cached"]


def test_what_the_build_writes_or_never_looks_for_does_not_count(scaffold, outside):
    configure(scaffold, include=[str(outside)], link_flags=[f"-Wl,-Map={outside}/kernel.map"])
    assert build(answering(scaffold, "#include <stddef.h>", "1")).status == "built"
    write(outside, {"other.h": "", "kernel.map": ""})

    assert build(scaffold).status == "cached"
