"""g++ is the oracle: `abi diff` calls a change breaking exactly when the compiled code differs."""

import re

import pytest

from support import run
from support.abi import difference, releases

AB = "char a; int b;"
PLAIN = f"struct S {{ {AB} }};"
PACKED = "__attribute__((packed))"
LAYOUTS = [
    ("struct S { int a : 3; int b : 5; };", "struct S { int a : 4; int b : 5; };"),
    ("struct S { int a : 3, b : 5; };", "struct S { int a : 3, b : 6; };"),
    ("struct S { int a : 3; int b : 5; };", "struct S { int a : 3; int : 0; int b : 5; };"),
    ("struct S { int a, b; };", "struct S { int b, a; };"),
    ("struct S { int a; int b; };", "union S { int a; int b; };"),
    (f"struct S {{ struct {{ {AB} }}; }};", f"struct S {{ union {{ {AB} }}; }};"),
    (PLAIN, f"struct alignas(64) S {{ {AB} }};"),
    (PLAIN, f"struct {PACKED} S {{ {AB} }};"),
    (PLAIN, f"struct [[gnu::packed]] S {{ {AB} }};"),
    (PLAIN, f"struct S {{ {AB} }} __attribute__((__aligned__(32)));"),
    (PLAIN, "struct S { char a; alignas(16) int b; };"),
    (PLAIN, f"struct S {{ char a; int b {PACKED}; }};"),
    (PLAIN, f"#pragma pack(1)\n{PLAIN}\n#pragma pack()"),
    (PLAIN, f'_Pragma("pack(push, 2)")\n{PLAIN}\n_Pragma("pack(pop)")'),
    (PLAIN, f"#pragma pack(push, 1)\n#pragma pack(pop)\n{PLAIN}"),
    (PLAIN, f"struct [[nodiscard]] S {{ {AB} }};"),
    (PLAIN, f'extern "C" {{ {PLAIN} }}'),
    (PLAIN, f"struct S {{ {AB} ~S(); }};"),
    (PLAIN, f"struct S {{ {AB} ~S() = default; }};"),
    (f"typedef struct {{ {AB} }} S;", f"typedef struct {PACKED} {{ {AB} }} S;"),
    (f"struct alignas(8) S {{ {AB} }};", f"struct S {{ {AB} }} __attribute__((aligned(8)));"),
    *(
        (f"{old} struct S {{ char a; T b; }};", f"{new} struct S {{ char a; T b; }};")
        for old, new in [
            ("enum T { X };", f"enum {PACKED} T {{ X }};"),
            ("typedef int T;", "typedef int T __attribute__((aligned(16)));"),
        ]
    ),
    *(
        (f"struct B {{ int x; }}; struct S {old} {{ {AB} }};",
         f"struct B {{ int x; }}; struct S {new} {{ {AB} }};")
        for old, new in [(": B", ": virtual B"), ("", ": private B")]
    ),
    (
        "struct E {}; struct S { int a, b; E e; };",
        "struct E {}; struct S { int a, b; [[no_unique_address]] E e; };",
    ),
]  # fmt: skip
USE_LAYOUT = """
    int size() { return sizeof(S) * 1000 + alignof(S); }
    long read(S &s) { return s.a + 7 * s.b; }
    int pass(S s) { return s.b; }
"""
F = "int f(int);"
LINKAGES = [
    (f'extern "C" {F}', F),
    (F, f'#ifdef __cplusplus\nextern "C" {{\n#endif\n{F}\n#ifdef __cplusplus\n}}\n#endif'),
    (f'extern "C" {F}', f'extern "C" {{ {F} }}'),
    (f'extern "C" {{ {F} }}', f'extern "C" {{ extern "C++" {F} }}'),
    (f"inline namespace v1 {{ {F} }}", f"inline namespace v2 {{ {F} }}"),
    (F, f"inline namespace v1 {{ {F} }}"),
    (F, f'[[gnu::abi_tag("v2")]] {F}'),
    (F, 'int f(int) __asm__("f_v2");'),
    (F, f'__attribute__((visibility("hidden"))) {F}'),
    (F, f'__attribute__((visibility("default"), warn_unused_result)) {F}'),
    (F, "inline int f(int x) { return x; }"),
    *(
        (f"{old}\n#define f(x) (x + v)", f"{new}\n#define f(x) (x + v)")
        for old, new in [
            ("extern int v;", "extern thread_local int v;"),
            ("extern int v;", 'extern "C" int v;'),
        ]
    ),
    (
        "struct S { virtual int g(int); virtual int g(char); }; extern S *s;\n#define f s->g",
        "struct S { virtual int g(char); virtual int g(int); }; extern S *s;\n#define f s->g",
    ),
]
USE_LINKAGE = "int call() { return f(1); }"


def assembly(header, use):
    command = ["g++", "-std=c++20", "-O1", "-fPIC", "-w", "-S", "-o", "-", "-x", "c++", "-"]
    return re.sub(r"\.LF[BE]\d+", "", run(*command, input=f"{header}\n{use}").stdout)


@pytest.mark.parametrize(
    ("old", "new", "use"),
    [*((*pair, USE_LAYOUT) for pair in LAYOUTS), *((*pair, USE_LINKAGE) for pair in LINKAGES)],
    ids=lambda text: " ".join(text.split())[:50],
)
def test_a_change_of_layout_or_linkage_is_breaking(tmp_path, old, new, use):
    found = difference(*releases(tmp_path, old, new))
    assert found.unparsed == []
    effects = {change.effect for change in found.changes} - {"none"}
    assert effects == ({"binary"} if assembly(old, use) != assembly(new, use) else set())
