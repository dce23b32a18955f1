"""Generates op.h: the contract's arguments as a C++ struct."""

import re
from collections.abc import Sequence

from opforge.contract import Contract
from opforge.contract.signature import Kind, Parameter

# Types are qualified, since a field may have the name of one.
_SCALARS = {
    Kind.INT: ("::int64_t", "{0}.as.integer"),
    Kind.FLOAT: ("double", "{0}.as.real"),
    Kind.BOOL: ("bool", "{0}.as.integer != 0"),
    Kind.STRING: ("opforge::Text", "opforge::Text({0})"),
    Kind.INTS: ("opforge::Ints", "opforge::Ints({0})"),
    Kind.FLOATS: ("opforge::Floats", "opforge::Floats({0})"),
    Kind.DTYPE: ("opforge::DType", "opforge::DType{{{0}.as.dtype.code, {0}.as.dtype.bits}}"),
}

# What no field can be called: keywords, C's lower-case macros, the compiler's names, and our own.
_RESERVED_TEXT = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum errno explicit
    export extern false float for friend goto if inline int long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    return short signed sizeof static static_assert static_cast stderr stdin stdout struct switch
    template this thread_local throw true try typedef typeid typename union unsigned using virtual
    void volatile wchar_t while xor xor_eq
    Args opforge_from opforge_leading opforge_signature
"""
_RESERVED = frozenset(_RESERVED_TEXT.split())
_COMPILERS_OWN = re.compile(r"__.*|_[A-Z].+")
_MAY_BE_MACRO = re.compile(r".*[A-Z].*|complex|i386|imaginary|linux|math_errhandling|typeof|unix")
"""On some platform or with some header. Such a field has two spellings, and one always works."""
_NEVER_HIDDEN = ("defined", "half2")
"""The first cannot be a macro, and kernels must see the second as the struct does."""

_TEMPLATE = """\
// Generated from op.py. Edit that file instead.
#pragma once

#include <opforge/names.h>

#define OPFORGE_SIGNATURE "{signature}"

// A field may have the name of a macro.
{hide}

struct Args {{
{fields}

  static constexpr const char* opforge_signature = "{signature}";
  static constexpr int opforge_leading = {leading};

  static Args opforge_from(const ::OpforgeValue* values) {{
    return {{
{initialisers}
    }};
  }}
}};

{restore}
"""


def generate_header(contract: Contract) -> str:
    members = [_member(index, parameter) for index, parameter in enumerate(contract.parameters)]
    for index, name in enumerate(contract.outputs + contract.sizes, start=len(members)):
        members.append(("opforge::Output", name, f'opforge::Output(values, {index}, "{name}")'))
    fields = _field_names([name for _, name, _ in members])
    guarded = [field for field in fields if field not in _NEVER_HIDDEN]
    return _TEMPLATE.format(
        signature=contract.signature,
        leading=contract.leading,
        fields="\n".join(f"  {members[index][0]} {field};" for field, index in fields.items()),
        initialisers="\n".join(f"        {members[index][2]}," for index in fields.values()),
        hide="\n".join(f'#pragma push_macro("{field}")\n#undef {field}' for field in guarded),
        restore="\n".join(f'#pragma pop_macro("{field}")' for field in guarded),
    )


def _field_names(names: Sequence[str]) -> dict[str, int]:
    """Each field, with the index of the value that it holds."""
    taken = set(names)

    def respelt(name: str) -> str:
        field = f"arg{name}" if _COMPILERS_OWN.fullmatch(name) else f"{name}_"
        while field in taken:
            field += "_"
        taken.add(field)
        return field

    fields, seconds = {}, {}
    for index, name in enumerate(names):
        if name in _RESERVED or _COMPILERS_OWN.fullmatch(name):
            fields[respelt(name)] = index
        else:
            fields[name] = index
            if _MAY_BE_MACRO.fullmatch(name):
                seconds[respelt(name)] = index
    return fields | seconds


def _member(index: int, parameter: Parameter) -> tuple[str, str, str]:
    """A field's type, name and initialiser."""
    if parameter.holds_tensors:
        kind = "opforge::Output" if parameter.overwritten else "opforge::Input"
        kind += "s" * (parameter.kind is Kind.TENSORS)
        return kind, parameter.name, f'{kind}(values, {index}, "{parameter.name}")'
    kind, pattern = _SCALARS[parameter.kind]
    read = pattern.format(f"values[{index}]")
    if parameter.optional:
        return (
            f"opforge::Optional<{kind}>",
            parameter.name,
            f"{{values[{index}].kind != ::OPFORGE_NONE, {read}}}",
        )
    return kind, parameter.name, read
