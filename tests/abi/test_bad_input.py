"""Whatever the bytes, the answer is a result or an Error, and it comes soon."""

import contextlib
import os
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge.binaries.elf import Elf
from opforge.diagnose.abi.check import check
from opforge.diagnose.abi.diff import diff
from opforge.diagnose.abi.gpu_code import gpu_architectures
from opforge.diagnose.abi.parse import parse
from opforge.diagnose.abi.release import open_releases
from opforge.diagnose.abi.render import diff_document, use_lines
from opforge.diagnose.abi.uses import find_uses, read_sources
from opforge.errors import Error
from support import run
from support.abi import difference, releases, shared_library, wheel

pytestmark = pytest.mark.timeout(120)
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "150"))
fuzz = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
edits = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.sampled_from([0, 1, 8, 127, 255])),
    min_size=1,
    max_size=12,
)


def damage(path, data, changes, places):
    data = bytearray(data)
    for index, value in changes:
        data[places[index % len(places)]] = value
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elf")
    (folder / "map").write_text("V1 { use; };")
    flags = (f"-Wl,--version-script,{folder}/map,-rpath,$ORIGIN,-z,noseparate-code", "-s")
    return shared_library(folder / "a.so", "int use(char *s) { return puts(s); }", *flags)


def test_a_damaged_elf_file_is_read_or_refused(tmp_path, library):
    data = library.read_bytes()
    places = [index for index in range(4, len(data)) if any(data[index - 4 : index + 4])]

    @fuzz
    @given(edits)
    def attempt(changes):
        path = damage(tmp_path / "a.so", data, changes, places)
        try:
            elf = Elf(path)
            names = [*elf.needed, elf.soname, elf.rpath, elf.interpreter, *elf.symbols.exported]
            assert all(name is None or "\0" not in name for name in names)
            gpu_architectures(path)
        except Error as error:
            assert str(path) in str(error)

    attempt()


@pytest.mark.parametrize("size", [4, 40, 100, 1000])
def test_a_library_that_is_cut_short_is_refused(tmp_path, library, size):
    (tmp_path / "a.so").write_bytes(library.read_bytes()[:size])
    with pytest.raises(Error, match="is damaged"):
        check(tmp_path / "a.so")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "an empty file"),
        (lambda path: path.mkdir(), "not a file"),
        (os.mkfifo, "not a file"),
        (lambda path: wheel(path, {"a.so": ""}), "unpack it"),
        (lambda path: path.write_text("!<arch>\n"), "static archive"),
        (lambda path: run("gcc", "-c", "-x", "c", "-", "-o", path, input=""), "an object file"),
    ],
)
def test_what_is_no_library_is_named(tmp_path, make, message):
    make(tmp_path / "a.so")
    with pytest.raises(Error, match=message):
        check(tmp_path / "a.so")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (os.mkfifo, "neither a file nor a folder"),
        (
            lambda path: path.write_bytes(wheel(path, {"a.h": "int f();"}).read_bytes()[:-30]),
            "cut short",
        ),
        (lambda path: wheel(path, {"a.py": ""}), "has no C or C"),
        (lambda path: wheel(path, {"a.h": " " * (4 << 20)}), "more than real headers"),
        (lambda path: wheel(path, {"a.h": ""}, zipfile.ZIP_BZIP2), "in a way that wheels do not"),
    ],
)
def test_what_is_no_wheel_is_named(tmp_path, make, message):
    make(tmp_path / "a.whl")
    with pytest.raises(Error, match=message):
        difference(tmp_path / "a.whl", tmp_path / "a.whl")


def test_a_damaged_wheel_is_read_or_refused(tmp_path):
    good = wheel(tmp_path / "good.whl", {"a.h": "int f();"})
    data = wheel(tmp_path / "a.whl", {"a.h": "int f(int);", "../b.h": "int g();"}).read_bytes()

    @fuzz
    @given(edits)
    def attempt(changes):
        with contextlib.suppress(Error):
            difference(good, damage(tmp_path / "a.whl", data, changes, range(len(data))))

    attempt()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.whl", "good.whl"]


def test_a_folder_with_a_loop_of_links_is_read_once(tmp_path):
    old, new = releases(tmp_path, "int f();", "")
    (old / "loop").symlink_to(old)
    os.mkfifo(old / "pipe.h")
    assert [change.subject.name for change in difference(old, new).changes] == ["f"]


WORDS = (
    "class struct enum union namespace template typedef using operator requires public: private: "
    "virtual const int A B f MY_API MY_MACRO( extern friend inline final override auto 0 ~ * & "
    """{ } ( ) [ ] < > ; , : :: = . -> ... " ' /* */ // R"( \\ é \0"""
)
PIECES = [
    *WORDS.split(" "),
    *("\n", "\n#if X\n", "\n#else\n", "\n#endif\n", "\n#define ", "\n#include ", '"api.h"'),
    *("struct A : B {", "};", "int f(A a = {});", "enum E { X, Y };", "using namespace A;"),
]
soup = st.lists(st.sampled_from(PIECES), max_size=25).map(" ".join)


def test_any_text_can_be_compared_and_searched(tmp_path):
    @fuzz
    @given(soup, soup, soup)
    def attempt(before, after, source):
        old, new = releases(tmp_path, before, after)
        (tmp_path / "a.cc").write_text(f'#include "api.h"\n{source}')
        with open_releases(old, new) as opened:
            found = diff(*opened)
            uses = find_uses(read_sources([tmp_path / "a.cc"], ()), found, *opened)
        assert all(row["name"] for row in diff_document(found, uses)["changes"])
        assert list(use_lines(found, uses, 1, None))

    attempt()


@pytest.mark.parametrize(
    "piece",
    [
        "{",
        "(",
        "/*",
        '"',
        'R"(',
        "namespace a {",
        "struct A {",
        "#if X\n",
        "A_B ",
        "A_B(",
        "a<",
        "template <",
        "[[",
        "\\\n",
        "a::",
        "A_B(x)\n",
    ],
)
def test_endless_repetition_does_not_stall_the_parser(piece):
    header = parse("a.h", f"#define BEFORE 1\nint f();\n{piece * 30_000}".encode())
    assert header.unparsed or "f" in [found.name for found in header.declarations]
