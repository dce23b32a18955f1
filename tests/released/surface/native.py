"""The C ABI's constants and layout, as a compiler sees them."""

import json
from pathlib import Path

import opforge
from support import run

INCLUDE = Path(opforge.__file__).parent / "include"

_PROGRAM = """
#include <cxxabi.h>
#include <opforge/abi.h>
#include <stddef.h>
#include <stdio.h>
#include <typeinfo>

#define TYPE(...) abi::__cxa_demangle(typeid(__VA_ARGS__).name(), nullptr, nullptr, nullptr)
#define CONSTANT(name) printf("{\\"value\\": %d}\\n", name);
#define FUNCTION(name) printf("{\\"type\\": \\"%s\\"}\\n", TYPE(name));
#define STRUCT(name) printf("{\\"bytes\\": %zu}\\n", sizeof(name));
#define FIELD(name, field) printf( \\
    "{\\"offset\\": %zu, \\"type\\": \\"%s\\"}\\n", offsetof(name, field), TYPE(name{}.field));
"""


def layout(names, folder, include=INCLUDE):
    """The facts of each constant, function, struct and struct.field. One that is gone fails."""
    source = folder / "layout.cc"
    source.write_text(f"{_PROGRAM}\nint main() {{ {' '.join(map(_statement, names))} }}\n")
    run("c++", f"-I{include}", source, "-o", folder / "layout")
    lines = run(folder / "layout").stdout.splitlines()
    return dict(zip(names, map(json.loads, lines), strict=True))


def _statement(name):
    struct, _, field = name.partition(".")
    if field:
        return f"FIELD({struct}, {field})"
    return f"{'CONSTANT' if name.isupper() else 'FUNCTION' if name.islower() else 'STRUCT'}({name})"
