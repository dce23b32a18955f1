"""Tells the growth of a public surface from a break.

A surface maps each name to its facts. Most facts must stay equal; those in RULES may grow.
"""

import ast
from typing import NamedTuple


def breaks(released, today):
    """A line for each thing that a program written against `released` could trip over."""
    found = []
    for name, facts in released.items():
        if name not in today:
            found.append(f"{name} is gone")
            continue
        for fact, old in facts.items():
            new = today[name].get(fact)
            if new != old and (new is None or not RULES.get(fact, _never)(old, new)):
                found.append(f"{name}: {fact} was {old!r}, and is {new!r}")
    return found


class _Parameters(NamedTuple):
    positional: list[str]
    named: set[str]
    defaults: dict[str, str]
    starred: set[str]


def _parameters(signature):
    declared = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    keywords = [each.arg for each in declared.kwonlyargs]
    defaults = [
        *zip(reversed(positional), reversed(declared.defaults), strict=False),
        *zip(keywords, declared.kw_defaults, strict=True),
    ]
    return _Parameters(
        positional,
        named={*positional[len(declared.posonlyargs) :], *keywords},
        defaults={name: ast.unparse(value) for name, value in defaults if value},
        starred={star for star, has in (("*", declared.vararg), ("**", declared.kwarg)) if has},
    )


def _takes_the_same_calls(before, after):
    old, new = _parameters(before), _parameters(after)
    # A parameter in front of *args would take one of its values.
    kept = new.positional if "*" in old.starred else new.positional[: len(old.positional)]
    added = {*new.positional, *new.named} - {*old.positional, *old.named}
    return (
        kept == old.positional
        and old.named <= new.named
        and old.starred <= new.starred
        and old.defaults.items() <= new.defaults.items()
        and added <= new.defaults.keys()
    )


def _schema_takes_the_same_calls(before, after):
    import torch

    old, new = map(torch._C.parse_schema, (before, after))
    return new.is_backward_compatible_with(old)


def _never(old, new):
    return False


RULES = {
    "signature": _takes_the_same_calls,
    "schema": _schema_takes_the_same_calls,
    "offers": lambda old, new: set(old) <= set(new),
    "demands": lambda old, new: set(new) <= set(old),
}
