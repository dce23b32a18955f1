"""Python names, the objects that they return, and the schemas in torch.ops."""

import ast
import inspect
import pkgutil

import torch

import opforge
from opforge.platforms import Platform
from support.models import tiny

CONTRACT = ("backward", "benchmarks", "samples")
"""What op.py uses of a contract. The rest of it is internal."""


def names(released):
    """The facts of those of these names, each MODULE or MODULE:NAME, that resolve."""
    found = {}
    for name in released:
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        # Subclasses override these, so they would not take a new parameter.
        overridden = name.startswith("opforge.platforms:Platform.")
        found[name] = {
            "overridden as" if overridden and fact == "signature" else fact: each
            for fact, each in _facts(value).items()
        }
    return found


def returned():
    """The attributes of what public functions give back."""

    @opforge.operator(dtypes=opforge.FLOATS)
    def contract(x: opforge.Tensor) -> opforge.Tensor: ...

    x = torch.ones(2)
    with opforge.policy(prefer="reference"), opforge.trace() as calls:
        opforge.ops.rms_norm(x, x)
        choice = opforge.which(opforge.ops.rms_norm, x, x)
    objects = {
        "accelerate()": opforge.accelerate(tiny()),
        "cache_info()": opforge.cache_info(),
        "trace()[0]": calls[0],
        "which()": choice,
        "float32": opforge.float32,
        "Tensor()": opforge.Tensor((2,), opforge.float32),
    }
    found = {f"operator()().{name}": _facts(getattr(contract, name)) for name in CONTRACT}
    for call, value in objects.items():
        if call != "float32" and isinstance(value, tuple):  # Programs unpack it.
            found[call] = {"fields": list(value._fields)}
        for name in public(value):
            member = getattr(value, name)
            found[f"{call}.{name}"] = _facts(member) if callable(member) else {"is": _kind(member)}
    return found


def schemas():
    registered = [name for name in dir(opforge.ops) if hasattr(torch.ops.opforge, name)]
    return {
        name: {"schema": str(getattr(torch.ops.opforge, name).default._schema)}
        for name in registered
        if not name.startswith("_")
    }


def public(value):
    return [name for name in dir(value) if not name.startswith("_") and not hasattr(tuple, name)]


def _facts(value):
    if inspect.ismodule(value):
        return {"offers": sorted(getattr(value, "__all__", ()))}
    if value is Platform:
        return {"demands": sorted(value.__abstractmethods__)}
    if inspect.isclass(value) and issubclass(value, Exception):
        bases = [each.__name__ for each in value.__mro__]
        return {"signature": _signature(value), "offers": bases}
    if inspect.isclass(value) or inspect.isroutine(value):
        return {"signature": _signature(value)}
    if isinstance(value, str | int | tuple | None):
        return {"value": repr(value)}
    return {}


def _kind(value):
    """The built-in type that it can be used as."""
    return next(each.__name__ for each in type(value).__mro__ if each.__module__ == "builtins")


def _signature(function):
    parameters = [
        each.replace(annotation=each.empty, default=_default(each))
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _default(parameter):
    """Itself if a literal spells it, else its type's name."""
    if parameter.default is parameter.empty:
        return parameter.empty
    try:
        return ast.literal_eval(repr(parameter.default))
    except (SyntaxError, ValueError):
        return f"<{type(parameter.default).__name__}>"
