import json

import pytest

from opforge.diagnose.abi import release
from support import cli, write
from support.abi import difference, releases, wheel


def summary(tmp_path, old, new):
    found = difference(*releases(tmp_path, old, new))
    assert found.unparsed == []
    return {
        " ".join(
            [c.change, c.subject.name, *[c.after.name] * (c.after.name != c.subject.name), c.effect]
        )
        if c.after
        else f"{c.change} {c.subject.name} {c.effect}"
        for c in found.changes
    }


SAME = {
    "comments": ("/* 2020 */ int f(int a); // old", "/* 2021 { */\nint f(int a /* why */);"),
    "spacing": (
        "std::vector<std::vector<int> > f(int*a,int &b);",
        "std::vector<std::vector<int>>\nf(int* a,\n int& b);",
    ),
    "parameter names": (
        "inline int f(int a, void (*g)(int x)) { return a; }",
        "inline int f(int b, void (*)(int)) { return b; }",
    ),
    "template names": (
        "template <class T> struct A { T f(T); };",
        "template <typename U> struct A { U f(U); };",
    ),
    "macro names": ("#define M(a, b) a + \\\n   b", "#define M(x,y) x+y // sum"),
    "const": ("void f(const T &a, const int b);", "void f(T const& a, int b);"),
    "void": ("unsigned f(void);", "unsigned int f();"),
    "qualification": ("namespace a { void f(a::T); }", "namespace a { void f(T); }"),
    "nesting": ("namespace a { namespace b { int f(); } }", "namespace a::b { int f(); }"),
    "inline namespace": (
        "namespace a { inline namespace v2 { int f(); } }",
        "namespace a::inline v2 { int f(); }",
    ),
    "order": ("int f(); int g();", "int g(); int f();"),
    "repetition": ("int f();", "int f(); int f();"),
    "export macros": (
        "class A { public: int f(); }; T g();",
        "class MY_API A { public: NODISCARD int f(); }; T MY_EXPORT g();",
    ),
    "attributes": (
        "const T &f(const T &x);",
        "[[nodiscard]] __attribute__((pure)) const T &f(const T &x MY_BOUND);",
    ),
    "guards": (
        "#ifndef A_H\n#define A_H\nint f();\n#endif",
        "#pragma once\n#include <map>\nint  f();",
    ),
    "typedef": ("typedef int (*F)(int a);", "using F = int (*)(int);"),
    "trailing return": ("int f();", "auto f() -> int;"),
    "dead code": ("int f();", "#if 0\nint g(); it's {\n#endif\nint f();"),
    "announcements": ("int f();", "class B; enum class E : int; int f(); static_assert(1);"),
    "private": ("class A { void f(); int a; };", "class A { void g(); int b; };"),
    "undefined again": ("int f();", "#define X 1\nint f();\n#undef X"),
    "enum values": ("enum E { A, B, C };", "enum E { A = 0, B = 0x1, C, };"),
}


@pytest.mark.parametrize("case", SAME)
def test_spelling_is_no_change(tmp_path, case):
    assert summary(tmp_path, *SAME[case]) == set()


BODY = "do { if (enabled() && last(x) != 0) { report(x, last(x), __FILE__); } } while (false)"
CHANGES = [
    ("int f(); int g(int);", "int f();", "removed g source"),
    ("int f();", "int f(); void g(int);", "added g none"),
    ("int f(int);", "int f(int, int);", "changed f source"),
    ("int f(int);", "int f(int, int = 0);", "changed f binary"),
    ("int f(S s);", "int f(const S &s);", "changed f binary"),
    ("int f(int);", "S f(int);", "changed f source"),
    ("void f(a::T);", "void f(b::T);", "changed f source"),
    ("int f(int a = 1);", "int f(int a = 2);", "changed f meaning"),
    ("int f(V a = {});", "int f(V a);", "changed f source"),
    ("int f(int); int f(S);", "int f(int);", "removed f source"),
    ("inline int f() { return 1; }", "inline int f() { return 2; }", "changed f none"),
    ('inline auto f() { return "a b"; }', 'inline auto f() { return "a  b"; }', "changed f none"),
    ('extern "C" {\nint f(int);\n}', 'extern "C" {\nint f(long);\n}', "changed f source"),
    ("int get_size(S);", "int get_sizes(S);", "renamed get_size get_sizes source"),
    ("void open(int);", "void shut(int);", "removed open source", "added shut none"),
    ("namespace a { int f(); }", "namespace b { int f(); }", "moved a::f b::f source"),
    ("int f(int); int f(S);", "using detail::f;", "changed f none"),
    ("struct A { int f(); int g(); }; int h();", "int h();", "removed A source"),
    ("struct A { int f() const; };", "struct A { int f(); };", "changed A::f source"),
    ("struct A { int f(); };", "class A { int f(); };", "changed A::f source"),
    ("struct A { A(int); };", "struct A { explicit A(int); };", "changed A::A source"),
    ("struct A { A(const A &); };", "struct A { A(const A &) = delete; };", "changed A::A source"),
    (
        "struct A { int operator()(int); operator bool(); };",
        "struct A { operator bool(); };",
        "removed A::operator () source",
    ),
    ("struct A { int x; };", "struct A { long x; };", "changed A::x source", "changed A binary"),
    ("class A { int x; };", "class A { int x, y; };", "changed A binary"),
    ("struct A {};", "struct A { virtual int f() = 0; };", "added A::f source", "changed A binary"),
    (
        "struct A { virtual int f(); };",
        "struct A { virtual int f(int = 0); };",
        "changed A::f source",
    ),
    ("struct A : B { int f() override; };", "struct A : B {};", "removed A::f none"),
    ("struct A : B {};", "struct A {};", "changed A source"),
    ("struct A : B {};", "struct M : B {}; struct A : M {};", "changed A binary", "added M none"),
    (
        "struct B {}; struct A : B { int f(); };",
        "struct B { int f(); }; struct A : B {};",
        "moved A::f B::f none",
        "added B::f none",
    ),
    (
        "struct Old { Old(); int f(Old); int g(); };",
        "struct New { New(); int f(New); int g(); };",
        "renamed Old New source",
    ),
    (
        "struct Old { int f(); };",
        "struct New { int f(); }; using Old = New;",
        "changed Old none",
        "added New none",
    ),
    (
        "template <class T> struct A {};",
        "template <class T, int N> struct A {};",
        "changed A source",
    ),
    (
        "template <class T> struct A {};",
        "template <class T, int N = 1> struct A {};",
        "changed A none",
    ),
    (
        "template <class T> int f(T);",
        "template <class T> requires (N<T> > 1) && b::C<T> int f(T);",
        "changed f none",
    ),
    ("enum E { A, B, C };", "enum E { A, C };", "removed E::B source", "changed E::C binary"),
    ("enum E { A = 1 };", "enum E { A = 2, B };", "changed E::A meaning", "added E::B none"),
    ("typedef enum : int8_t { A, B } E;", "typedef enum : int8_t { A } E;", "removed E::B source"),
    ("enum E { A };", "enum class E { A };", "changed E source", "changed E::A source"),
    ("const int A = 1, B = 2;", "const int A = 1, B = 3;", "changed B meaning"),
    ("inline int A::f() { return 1; } int g(S);", "", "removed g source"),
    ("using P = A *;", "using P = B *;", "changed P source"),
    ("constexpr int kSize = 1'000;", "constexpr int kSize = 2'000;", "changed kSize meaning"),
    ("#define LIB_VERSION 1", "#define LIB_VERSION 2", "changed LIB_VERSION none"),
    ("const int kVersionMajor = 1;", "const int kVersionMajor = 2;", "changed kVersionMajor none"),
    ("#define CONVERSION 1", "#define CONVERSION 2", "changed CONVERSION meaning"),
    ("#define VERSION_BYTES 1", "#define VERSION_BYTES 2", "changed VERSION_BYTES meaning"),
    (
        "struct A { static constexpr int N = 1; };",
        "struct A { static constexpr int N = 2; };",
        "changed A::N meaning",
    ),
    ("#define M(a) f(a)", "#define M(a, b) f(a, b)", "changed M source"),
    ("#define M(a) f(a); sync()", "#define M(a) f(a)", "changed M meaning"),
    (
        f"#define CHECK_UCE_ERROR(x) {BODY}",
        f"#define CHECK_RECOVERABLE_ERROR(x) {BODY.replace('enabled()', '(enabled() || other())')}",
        "renamed CHECK_UCE_ERROR CHECK_RECOVERABLE_ERROR source",
    ),
    ("#define ALPHA 1", "#define OMEGA 1", "removed ALPHA source", "added OMEGA none"),
    (
        "MY_API DEF_VAR(Ptr, kAdd, make(1))\nDEF_VAR(Ptr, kSub, make(2))\n",
        "DEF_VAR(Ptr, kSub, make(2))\n",
        "removed kAdd source",
    ),
    (
        "class MY_API A : public B {\n public:\n  DECLARE_PARENT(A, B)\n  int f();\n};",
        "class MY_API A : public B {\n public:\n  DECLARE_PARENT(A, B)\n};",
        "removed A::f source",
    ),
    (
        "#ifdef X\nint f(int a) {\n#else\nint f(long a) {\n#endif\n}\nint g();",
        "#ifdef X\nint f(int a) {\n#else\nint f(long a) {\n#endif\n}",
        "removed g source",
    ),
    (
        "#ifdef X\nint f();\n#else\nint g(S);\n#endif",
        "#ifdef X\nint f();\n#endif",
        "removed g source",
    ),
    (
        'auto s = R"(}" /*)"; char c = \'{\'; int g(S);',
        'auto s = R"(}" /*)"; char c = \'{\';',
        "removed g source",
    ),
]


@pytest.mark.parametrize("case", CHANGES, ids=lambda case: case[2])
def test_a_change_is_named_and_judged(tmp_path, case):
    old, new, *expected = case
    assert summary(tmp_path, old, new) == set(expected)


def test_headers_that_move_are_followed(tmp_path):
    old = {
        "a/same.h": "int f();",
        "a/edited.h": "int g(); int h(S);",
        "a/name.h": "struct K {};",
        "gone.h": "int k(T);",
    }
    new = {
        "b/same.h": "int f();",
        "b/edited.h": "int g();",
        "a/other.h": "struct K { };",
        "fresh.h": "",
    }
    assert summary(tmp_path, old, new) == {
        "moved a/same.h b/same.h source",
        "moved a/edited.h b/edited.h source",
        "moved a/name.h a/other.h source",
        "removed gone.h source",
        "added fresh.h none",
        "removed h source",
        "removed k source",
    }


@pytest.mark.parametrize(("include", "effect"), [("", "source"), ('#include "b.h"', "none")])
def test_a_moved_declaration_breaks_unless_its_header_still_brings_it(tmp_path, include, effect):
    old = {"a.h": "struct A { int f(); };", "b.h": "int g();"}
    new = {"a.h": include, "b.h": "int g(); struct A { int f(); };"}
    assert summary(tmp_path, old, new) == {f"moved A {effect}"}


def test_dropping_a_second_declaration_breaks_nothing(tmp_path):
    old = {"a.h": '#include "b.h"\nint f();', "b.h": "int f();"}
    assert summary(tmp_path, old, {**old, "a.h": '#include "b.h"'}) == {"moved f none"}


def test_what_cannot_be_parsed_is_told_and_costs_nothing_else(tmp_path):
    shared = "@interface Same : Object @end;\n"
    old, new = f"{shared}int f(int);\nint g(S);", f"{shared}int f(int ^^ @);\nint h();"
    found = difference(*releases(tmp_path, old, new))
    assert [(side, u.line) for side, u in found.unparsed] == [("new", 2)]
    assert {(c.change, c.subject.name) for c in found.changes} == {
        ("changed", "f"),
        ("removed", "g"),
        ("added", "h"),
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("gbk"),
    ],
)
def test_encodings_and_line_ends_are_no_change(tmp_path, save):
    text = "#define M(a) \\\n  a // 算子\nint f(int);\n"
    old, new = releases(tmp_path, text, "")
    (new / "api.h").write_bytes(save(text + "int g();\n"))
    [change] = difference(old, new).changes
    assert (change.subject.name, change.subject.line) == ("g", 4)


def test_only_files_that_differ_are_read_from_a_wheel(tmp_path, monkeypatch):
    common = {f"lib/include/{n}.h": f"int f{n}();" for n in range(20)}
    old = wheel(
        tmp_path / "a.whl", {**common, "lib/include/x.h": "int x();", "lib/m.h": "int m();"}
    )
    new = wheel(
        tmp_path / "b.whl", {**common, "lib/include/x.h": "long x();", "lib/n/m.h": "int m();"}
    )
    read, real = set(), release.Release.read
    monkeypatch.setattr(
        release.Release, "read", lambda self, name: read.add(name) or real(self, name)
    )
    assert len(difference(old, new).changes) == 2
    assert read == {"lib/include/x.h"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.whl", "b.whl"]


@pytest.mark.parametrize("folder", ["", "lib", "lib/include"])
def test_an_installed_package_lines_up_with_a_wheel(tmp_path, folder):
    site = write(tmp_path / "site", {"lib/include/a.h": "int f();", "lib/include/b.h": "int g();"})
    new = wheel(tmp_path / "b.whl", {"lib/include/a.h": "int f();", "lib/include/b.h": ""})
    [change] = difference(site / folder, new).changes
    assert (change.subject.name, change.subject.file) == ("g", "lib/include/b.h")


def test_many_headers_give_the_same_answer_on_several_cores(tmp_path):
    old, new = ({f"{n}.h": f"{kind} f{n}();" for n in range(200)} for kind in ("int", "long"))
    assert summary(tmp_path, old, new) == {f"changed f{n} source" for n in range(200)}


def test_the_command_puts_breaking_changes_first_and_fails_for_them(tmp_path):
    old, new = releases(
        tmp_path, 'int a(S);\nint z(const char *s = "\x1b[2J");', "int b();\nint a(S);"
    )
    done = cli("abi", "diff", old, new, "--json", check=False)
    first, second = json.loads(done.stdout)["changes"]
    assert done.returncode == 1
    assert {
        "change": "removed",
        "name": "z",
        "new_name": None,
        "file": "api.h",
        "line": 2,
        "breaking": True,
    }.items() <= first.items()
    assert (second["change"], second["breaking"]) == ("added", False)
    assert "\x1b" not in cli("abi", "diff", old, new, check=False).stdout
    assert cli("abi", "diff", old, old).stdout == "No declaration changed.\n"
