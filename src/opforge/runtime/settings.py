"""Reads a policy as people type it, in Python or in the environment."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

from opforge import platforms
from opforge.errors import Error, suggestion
from opforge.runtime import _caller, registry
from opforge.runtime.plugins import load_plugins
from opforge.runtime.policy import KINDS, Policy

Names = str | Iterable[str]

DEFAULT_CACHE_SIZE = 4096
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_log = logging.getLogger("opforge")


def amended(base: Policy, **given: Any) -> Policy:
    """The base with these settings in place of its own. per_op is merged operator by operator."""
    changes = {k: _SETTINGS[k][1](value, k) for k, value in given.items() if value is not None}
    orders = dict(changes.get("per_op", ()))
    for problem in _unknown_operators(orders, "per_op"):
        raise problem
    # A bare name speaks for every package, so it also replaces the outer block's full names.
    kept = {name: order for name, order in base.per_op if name.rpartition("::")[2] not in orders}
    changes["per_op"] = tuple(sorted((kept | orders).items()))
    return dataclasses.replace(base, **changes)


@cache
def environment_policy() -> Policy:
    """Read once, when it is first needed."""
    load_plugins()
    policy = Policy(**{name: _from_environment(name) for name in _SETTINGS})
    for problem in _unknown_operators(dict(policy.per_op), "OPFORGE_PER_OP"):
        _log.warning("opforge: %s", " ".join(str(problem).split()))  # Its package may load later.
    return policy


def check_environment() -> None:
    """Raise what is otherwise a warning, for a command that has loaded all that it ever will."""
    size_plan_cache()
    for problem in _unknown_operators(dict(_from_environment("per_op")), "OPFORGE_PER_OP"):
        raise problem
    environment_policy()


def _from_environment(name: str) -> Any:
    variable, read = _SETTINGS[name]
    return read(os.environ.get(variable, ""), variable)


def check_choice(text: str, setting: str) -> str:
    """One kind or id."""
    return _checked([_clean(text)], KINDS, "a kind", setting)[0]


@cache
def size_plan_cache() -> None:
    text = _clean(os.environ.get("OPFORGE_PLAN_CACHE_SIZE", ""))
    if text and not (text.isdecimal() and len(text) < 10):
        raise Error(
            "OPFORGE_PLAN_CACHE_SIZE is not a number of plans",
            needs="a whole number under a billion; 0 turns the cache off",
            found=repr(text),
        )
    _caller.resize_cache(int(text) if text else DEFAULT_CACHE_SIZE)


def _unknown_operators(names: Collection[str], setting: str) -> list[Error]:
    known = registry.operator_names() if names else set()
    return [
        Error(f"{setting} names {name!r}, which is no loaded operator", fix=suggestion(name, known))
        for name in names
        if name not in known
    ]


def _clean(text: str) -> str:
    """Less case, spaces, and the quotes that some env files keep."""
    return "".join(text.split()).strip("\"'").lower()


def _split(names: Names, setting: str) -> list[str]:
    items = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(item, str) for item in items):
        raise Error(f"{setting} must be a name or a list of names", found=repr(names))
    words = (word for item in items for word in re.split(r"[,|]", _clean(item)))
    return list(dict.fromkeys(filter(None, words)))


def _checked(names: list[str], plain: Collection[str], what: str, setting: str) -> tuple[str, ...]:
    for name in names:
        if name not in plain and name not in (ids := registry.implementation_ids()):
            near = [known for known in sorted(ids) if name in known.split(".")]
            raise Error(
                f"{setting} names {name!r}, which is neither {what} nor an implementation's id",
                fix=f"did you mean {near[0]!r}?" if near else suggestion(name, [*plain, *ids]),
            )
    return tuple(names)


def _choices(names: Names, setting: str) -> tuple[str, ...]:
    return _checked(_split(names, setting), KINDS, "a kind", setting)


def _filter(names: Names, setting: str) -> tuple[str, ...]:
    return _checked(sorted(_split(names, setting)), platforms.known(), "a platform", setting)


def _orders(per_op: Mapping[str, Names] | str, setting: str) -> tuple[tuple[str, Names], ...]:
    example = "rms_norm=vendor|reference;swiglu=portable"
    entries: list[tuple[str, Names]]
    if isinstance(per_op, str):
        entries = [entry.partition("=")[::2] for entry in _clean(per_op).split(";") if entry]
    elif isinstance(per_op, Mapping):
        entries = [(_clean(str(name)), order) for name, order in per_op.items()]
    else:
        raise Error(f"{setting} must map operators to choices", found=repr(per_op))
    orders: dict[str, tuple[str, ...]] = {}
    for name, order in entries:
        words = _split(order, setting)
        if not name or not words or any("=" in word for word in words):
            raise Error(f"{setting} has a malformed entry for {name!r}", needs=example)
        if name in orders:
            raise Error(f"{setting} names {name!r} twice", fix="keep one entry")
        # A package that loads later may bring ids of its own.
        later = [word for word in words if "." in word and name not in registry.operator_names()]
        _choices([word for word in words if word not in later], setting)
        orders[name] = tuple(words)
    return tuple(sorted(orders.items()))


def _switch(value: bool | str, setting: str) -> bool:
    text = _clean(str(value)) or "0"
    if text not in _TRUTH:
        raise Error(f"{setting} is neither on nor off", needs=", ".join(_TRUTH), found=repr(value))
    return _TRUTH[text]


_SETTINGS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "per_op": ("OPFORGE_PER_OP", _orders),
    "prefer": ("OPFORGE_PREFER", _choices),
    "allow": ("OPFORGE_ALLOW", _filter),
    "deny": ("OPFORGE_DENY", _filter),
    "strict": ("OPFORGE_STRICT", _switch),
}
