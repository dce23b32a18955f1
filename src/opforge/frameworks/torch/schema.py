"""A contract in PyTorch's schema language, under a name that PyTorch allows."""

import itertools
from collections.abc import Collection

import torch

from opforge.contract import Contract, DType
from opforge.contract.signature import NO_DEFAULT, Kind, Parameter
from opforge.frameworks.torch import compat

_TYPES = {
    Kind.TENSOR: "Tensor",
    Kind.INT: "SymInt",
    Kind.FLOAT: "float",
    Kind.BOOL: "bool",
    Kind.STRING: "str",
    Kind.INTS: "SymInt[]",
    Kind.DTYPE: "ScalarType",
    Kind.FLOATS: "float[]",
    Kind.TENSORS: "Tensor",
}
_Namespace = type(torch.ops.aten)
_KEPT_NAMESPACES = ("prim",)


def schema(contract: Contract, name: str, scalars: Collection[int] = (), first: str = "") -> str:
    """It has every default that it can, so that a program exported before a parameter was added
    still loads.

    scalars: the floats that may be symbolic. first: parameters to put before the contract's.
    """
    declared: list[str] = []
    defaulted = True  # A schema's defaults must come last.
    names = _parameter_names(contract)
    for index, parameter in reversed(list(enumerate(contract.parameters))):
        stand_in = has_stand_in(parameter)
        default = ("None" if stand_in else _default(parameter)) if defaulted else None
        defaulted = default is not None
        kind = "Scalar" if index in scalars else _TYPES[parameter.kind]
        kind += f"(a{index}!)" * parameter.overwritten
        kind += "[]" * (parameter.kind is Kind.TENSORS)
        kind += "?" * (parameter.optional or stand_in)
        declared.append(f"{kind} {names[index]}" + f"={default}" * defaulted)
    declared += [first] if first else []
    # An absent output is an undefined Tensor, as in ATen: torch.compile refuses `Tensor?` from an
    # operator that overwrites an argument.
    returns = ", ".join(["Tensor"] * len(contract.outputs))
    returns = returns if len(contract.outputs) == 1 else f"({returns})"
    return f"{name}({', '.join(reversed(declared))}) -> {returns}"


def has_stand_in(parameter: Parameter) -> bool:
    """Whether the schema says None for a default that it cannot spell, such as infinity."""
    spellable = parameter.default is NO_DEFAULT or _default(parameter) is not None
    return not (spellable or parameter.optional or parameter.drawn)


def free_name(package: str, name: str) -> tuple[str, str]:
    """A namespace and a name in torch.ops.

    The package is numbered if PyTorch keeps its name, or another project or signature has this
    operator there. An operator's name that PyTorch keeps, such as `name`, gains `_op`.
    """
    if _is_attribute(name) or not _is_name(name):
        name = f"{name.strip('_')}_op"
    candidates = itertools.chain([package], (f"{package}_{n}" for n in itertools.count(2)))
    return next(
        (namespace, name)
        for namespace in candidates
        if namespace not in _KEPT_NAMESPACES
        and _is_name(namespace)
        and isinstance(getattr(torch.ops, namespace, None), _Namespace)
        and not compat.is_defined(namespace, name)
    )


def _parameter_names(contract: Contract) -> list[str]:
    names = list(contract.names)
    for index, name in enumerate(names):
        if not _is_name(name):
            while name in names:
                name += "_"
            names[index] = name
    return names


def _is_attribute(name: str) -> bool:
    namespace = _Namespace("")
    return name in vars(namespace) or hasattr(type(namespace), name)


def _is_name(word: str) -> bool:
    """The schema's lexer has keywords of its own."""
    return compat.parses(f"op(int {word}) -> ()")


def _default(parameter: Parameter) -> str | None:
    """None if there is none, or if the schema language cannot spell it."""
    if parameter.default is NO_DEFAULT or parameter.drawn:
        return None
    value = parameter.plain(parameter.default)
    if isinstance(value, DType):
        return None
    if isinstance(value, str):
        return f'"{value}"' if value.isascii() and value.isidentifier() else None
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, float) and not (number == 0 or 1e-300 < abs(number) < 1e300):
            return None
    return repr(value)
