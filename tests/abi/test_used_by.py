"""The compiler is the oracle: the lines listed must be those that stop compiling."""

import json
import textwrap

import pytest

from opforge.diagnose.abi.diff import diff
from opforge.diagnose.abi.release import open_releases
from opforge.diagnose.abi.uses import find_uses, read_sources
from opforge.errors import Error
from support import cli, write
from support.abi import error_lines, releases

OLD = {
    "include/fw/api.h": """
        #pragma once
        #include "fw/extra.h"
        #define FW_CHECK(x) ((void)(x))
        #define FW_KEPT(x) ((void)(x))
        namespace fw {
        template <class T> struct Ptr { T *operator->() const; };
        struct Base { int inherited(); };
        struct Tensor : Base { int rank(); int size(); static int count(); int field; };
        struct Shape { int rank(); int size(); };
        Shape shape_of(Tensor);
        using TensorPtr = Ptr<Tensor>;
        struct Stream { Stream(); Stream(int, int); };
        struct Gone {};
        enum Mode { kFast, kSafe };
        enum class Level { Low, High };
        int view(Tensor);
        int scale(int);
        int pad(int);
        int sum(int);
        int sum(int, int);
        int shift(int, int = 0);
        TensorPtr make();
        namespace ops { int relu(int); }
        struct Pass { virtual int run(int); };
        struct Kernel { virtual void launch(); };
        }
        namespace facade { using namespace fw; }
    """,
    "include/fw/extra.h": "#pragma once\nnamespace fw { int helper(); }",
    "include/fw/old_place.h": "namespace fw { int wanderer(); }",
}
NEW = {
    "include/fw/api.h": """
        #pragma once
        #define FW_KEPT(x) ((void)(x))
        namespace fw {
        template <class T> struct Ptr { T *operator->() const; };
        struct Base {};
        struct Tensor : Base {};
        struct Shape { int rank(); int size(); };
        Shape shape_of(Tensor);
        using TensorPtr = Ptr<Tensor>;
        struct Stream { Stream(); };
        enum Mode { kSafe };
        enum class Level { High };
        int scale(int, int);
        int pad(int, int = 0);
        int sum(int);
        int shift(int, int);
        TensorPtr make();
        struct Pass { virtual int run(int, int = 0); };
        struct Kernel { virtual void launch(); virtual void plan() = 0; };
        }
        namespace fw::ops {}
        namespace facade { using namespace fw; }
    """,
    "include/fw/extra.h": OLD["include/fw/extra.h"],
    "include/fw/new/place.h": OLD["include/fw/old_place.h"],
}

SOURCES = {
    "qualified": """
        int a() { return fw::view({}); }
        int b() { return ::fw::ops::relu(1); }
        int c() { return fw::scale(1); }
        int d() { return fw::pad(1); }
        int e() { return fw::sum(fw::sum(1)); }
        int f() { return fw::sum(1,
                                 2); }
        int g() { return fw::shift(1); }
        int h() { return fw::shift(1, 2); }
        int i() { return facade::view({}); }
        int j() { return fw::helper(); }
        fw::Gone *k();
        int l() { return fw::kFast; }
        int m() { return fw::kSafe + int(fw::Level::High); }
        auto n = fw::Level::Low;
        void o() { FW_CHECK(1); }
        void p() { FW_KEPT(1); }
        int q(fw::Tensor t) { return view(t); }
    """,
    "namespaces": """
        namespace short_name = fw::ops;
        int a() { return short_name::relu(1); }
        namespace fw::mine { int b() { return ops::relu(1); } }
        using namespace fw;
        int c() { return scale(1); }
        int d() { return kFast; }
    """,
    "members": """
        int a(fw::Tensor &t) { return t.rank(); }
        int b(fw::Shape &s) { return s.rank(); }
        int c(const fw::TensorPtr &p) { return p->size(); }
        int d(fw::Ptr<fw::Tensor> q) { return q->inherited(); }
        int e() { return fw::make()->field; }
        int f() { return fw::Tensor::count(); }
        struct Mine { int size(); };
        int g(Mine mine) { return mine.size(); }
        void h() { fw::Stream stream(1, 2); }
        void i() { fw::Stream other; }
        void j(fw::Stream &given);
        int k(fw::Tensor x) { return fw::shape_of(x).rank(); }
        int l(fw::Tensor x) { auto y = x; return y.rank(); }
        int m() { return fw::Tensor().size(); }
    """,
    "subclasses": """
        struct A : fw::Pass {
          int run(int) override;
        };
        int call(fw::Pass &pass) { return pass.run(1); }
        struct B : public fw::Kernel {} b;
        struct C : public fw::Kernel { virtual void plan(); } c;
        struct D : fw::Tensor {
          int f() { return rank(); }
        };
    """,
    "lookalikes": """
        // fw::view(t) and FW_CHECK(1)
        const char *text = "fw::view(t)", *raw = R"(
        fw::view(t))";
        #if 0
        int dead = fw::view({});
        #endif
        #ifdef FW_CHECK
        #endif
        namespace other { int view(int); struct Gone {}; }
        int a() { return other::view(1); }
        other::Gone b;
        int scale(int);
        int c(int rank, int size) { int kFast = scale(rank); return kFast + size; }
        struct Own { int rank(); int field; };
        int d(Own own) { return own.rank() + own.field; }
    """,
}


def uses(old, new, *paths):
    with open_releases(old, new) as opened:
        return find_uses(read_sources(paths, (old, new)), diff(*opened), *opened)


@pytest.mark.parametrize("case", SOURCES)
def test_the_lines_listed_are_those_that_the_compiler_rejects(tmp_path, case):
    old, new = releases(tmp_path, OLD, NEW)
    source = tmp_path / "plugin.cc"
    source.write_text("#include <fw/api.h>" + textwrap.dedent(SOURCES[case]))
    assert error_lines(source, f"-I{old}/include") == set()
    rejected = error_lines(source, f"-I{new}/include")
    assert bool(rejected) == (case != "lookalikes")
    assert {use.line for use in uses(old, new, source)} == rejected


def test_includes_of_headers_that_left_are_listed(tmp_path):
    old, new = releases(tmp_path, {**OLD, "include/fw/util/string.h": "int s();"}, NEW)
    files = {
        "a.cc": '#include <string.h>\n#include "fw/old_place.h"\nint x = fw::wanderer();',
        "b.cu": "#  include <fw/util/string.h>",
        "own/old_place.h": "",
        "own/c.cc": '#include "old_place.h"',
    }
    found = uses(old, new, write(tmp_path / "src", files))
    assert [(use.path[-4:], use.line, use.change.change) for use in found] == [
        ("a.cc", 2, "moved"),
        ("b.cu", 1, "removed"),
    ]


def test_the_users_own_headers_supply_includes_and_namespaces(tmp_path):
    files = {
        "common.h": "#include <fw/api.h>\nusing namespace fw;",
        "a.cc": '#include "common.h"\nint a = helper();',
    }
    [use] = uses(*releases(tmp_path, OLD, NEW), write(tmp_path / "src", files))
    assert (use.line, use.change.after.file) == (2, "include/fw/extra.h")


def test_an_unusual_name_is_found_in_a_namespace_that_a_macro_opens(tmp_path):
    old, new = releases(tmp_path, "namespace fw { int ViewShape(); int abs(); }", "")
    write(
        tmp_path,
        {"a.cc": "BEGIN_FW\nint a = ViewShape();\nint b = abs();\nint c = my::ViewShape();"},
    )
    assert [use.line for use in uses(old, new, tmp_path / "a.cc")] == [2]


def test_the_exit_status_depends_on_the_uses_alone(tmp_path):
    old, new = releases(tmp_path, OLD, NEW)
    write(tmp_path, {"safe.cc": "int a = fw::pad(1);"})
    assert (
        "Nothing affected in 1 file" in cli("abi", "diff", old, new, "--used-by", tmp_path).stdout
    )

    (tmp_path / "hit.cc").write_bytes("// 注\r\n#define MINE FW_CHECK(1)\r\n".encode("utf-16"))
    done = cli("abi", "diff", old, new, "--used-by", tmp_path, "--json", check=False)
    [use] = json.loads(done.stdout)["uses"]
    assert done.returncode == 1
    assert (use["path"], use["line"], use["name"]) == (str(tmp_path / "hit.cc"), 2, "FW_CHECK")


@pytest.mark.parametrize(("path", "message"), [("typo", "not a file"), ("python", "no C or C")])
def test_finding_no_source_is_an_error_and_not_a_pass(tmp_path, path, message):
    write(tmp_path, {"python/a.py": ""})
    with pytest.raises(Error, match=message):
        read_sources([tmp_path / path], ())
