"""Generates op.h: the contract's arguments as a C++ struct."""

from opforge.contract import Contract
from opforge.contract.signature import Kind, Parameter

_SCALARS = {
    Kind.INT: ("int64_t", "{}.as.integer"),
    Kind.FLOAT: ("double", "{}.as.real"),
    Kind.BOOL: ("bool", "{}.as.integer != 0"),
    Kind.STRING: ("Text", "Text({})"),
    Kind.INTS: ("Ints", "Ints({})"),
}

# C++ keywords and macros that are fine names in Python. Such a field gets a trailing underscore.
_RESERVED_TEXT = """
    alignas alignof asm auto bitand bitor bool case catch char compl concept const constexpr default
    delete do double enum errno explicit export extern false float friend goto inline int long
    mutable namespace new noexcept nullptr operator private protected public register requires short
    signed sizeof static stderr stdin stdout struct switch template this throw true typedef typeid
    typename union unsigned using virtual void volatile xor
"""
_RESERVED = frozenset(_RESERVED_TEXT.split())

_TEMPLATE = """\
// Generated from op.py. Edit that file instead.
#pragma once

#include <opforge/kernel.h>

using opforge::bfloat16;
using opforge::Context;
using opforge::Input;
using opforge::Ints;
using opforge::ok;
using opforge::Optional;
using opforge::Output;
using opforge::Plan;
using opforge::Status;
using opforge::Text;
#ifndef OPFORGE_VENDOR_HALF  // Defined by kernels whose vendor headers declare a global half.
using opforge::half;
#endif

#define OPFORGE_SIGNATURE "{signature}"

struct Args {{
{fields}

  static constexpr const char* opforge_signature = OPFORGE_SIGNATURE;
  static constexpr int opforge_leading = {leading};

  static Args opforge_from(const OpforgeValue* values) {{
    return {{
{initialisers}
    }};
  }}
}};
"""


def generate_header(contract: Contract) -> str:
    members = [_member(index, parameter) for index, parameter in enumerate(contract.parameters)]
    for index, name in enumerate(contract.outputs + contract.sizes, start=len(members)):
        members.append(("Output", name, f'Output(values, {index}, "{name}")'))
    return _TEMPLATE.format(
        signature=contract.signature,
        leading=contract.leading,
        fields="\n".join(
            f"  {kind} {name}{'_' * (name in _RESERVED)};" for kind, name, _ in members
        ),
        initialisers="\n".join(f"        {initialiser}," for _, _, initialiser in members),
    )


def _member(index: int, parameter: Parameter) -> tuple[str, str, str]:
    """A field's type, name and initialiser."""
    if parameter.kind is Kind.TENSOR:
        kind = "Output" if parameter.overwritten else "Input"
        return kind, parameter.name, f'{kind}(values, {index}, "{parameter.name}")'
    kind, pattern = _SCALARS[parameter.kind]
    read = pattern.format(f"values[{index}]")
    if parameter.optional:
        return (
            f"Optional<{kind}>",
            parameter.name,
            f"{{values[{index}].kind != OPFORGE_NONE, {read}}}",
        )
    return kind, parameter.name, read
