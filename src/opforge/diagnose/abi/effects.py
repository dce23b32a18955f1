"""Judges two versions of one declaration: what differs, and whom that harms."""

import re
from collections.abc import Iterator

from opforge.diagnose.abi.model import CALLABLES, EFFECTS, Change, Declaration, Effect
from opforge.diagnose.abi.patterns import possessive
from opforge.diagnose.abi.source import compact

Finding = tuple[Effect, str]

_QUALIFIED = re.compile(r"(?::: )?(?:\w+ :: )*\w+|\S+")
_LITERAL_ONLY = possessive(r'(?:[-+() ]|\.?\d[\w.]*+|"[^"]*+"|#else)*+')
_NAME_PARTS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_VERSION_NAME = re.compile(
    r"\bversion(?: (?:major|minor|patch|level|micro|build|tweak|num|number|str|string|code))*$"
)
_FOR_SUBCLASSES = frozenset(
    ["it is now final", "it is now pure virtual", "it is no longer virtual"]
)
_NO_SYMBOL = frozenset(["pure", "defaulted", "deleted"])
_FLAGS: dict[str, tuple[str, Effect, Effect]] = {
    "deleted": ("deleted", "source", "none"),
    "explicit": ("explicit", "source", "none"),
    "final": ("final", "source", "none"),
    "pure": ("pure virtual", "source", "none"),
    "scoped": ("an enum class", "source", "none"),
    "static": ("static", "binary", "source"),
    "virtual": ("virtual", "binary", "source"),
    "noexcept": ("noexcept", "none", "none"),
}
"""What each is called, and the effects of gaining and of losing it."""


def same_type(first: str, second: str) -> bool:
    """`Tensor` is taken to be `at::Tensor`, but `at::Tensor` is not `ms::Tensor`."""
    if first == second:
        return True
    ours, theirs = _QUALIFIED.findall(first), _QUALIFIED.findall(second)
    return len(ours) == len(theirs) and all(
        a == b
        or a.endswith(f":: {b.removeprefix(':: ')}")
        or b.endswith(f":: {a.removeprefix(':: ')}")
        for a, b in zip(ours, theirs, strict=True)
    )


def _same_types(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return len(first) == len(second) and all(map(same_type, first, second))


def same_overload(before: Declaration, after: Declaration) -> bool:
    if before.kind != after.kind or not same_type(before.qualifiers, after.qualifiers):
        return False
    return before.kind not in CALLABLES or _same_types(
        before.parameters or (), after.parameters or ()
    )


def still_callable(before: Declaration, after: Declaration) -> bool:
    """Whether every call of one function is also a call of the other."""
    old, new = before.parameters or (), after.parameters or ()
    return (
        before.qualifiers in (after.qualifiers, after.qualifiers.removeprefix("const"))
        and after.accepts(len(old))
        and _same_types(_as_passed(old), _as_passed(new[: len(old)]))
    )


def judge(before: Declaration, after: Declaration) -> Change | None:
    if "private" in before.flags and "virtual" not in before.flags:
        return None if "private" in after.flags else Change("added", None, after, "none")
    findings = list(_differences(before, after))
    if not findings:
        return None
    worst = min((effect for effect, _ in findings), key=EFFECTS.index)
    shown = [text for effect, text in findings if effect != "none" or worst == "none"]
    for_subclasses = "private" in before.flags or all(
        text in _FOR_SUBCLASSES or text.endswith("overrides must follow")
        for effect, text in findings
        if effect == worst
    )
    return Change("changed", before, after, worst, "; ".join(shown), for_subclasses)


def _differences(before: Declaration, after: Declaration) -> Iterator[Finding]:
    if before.kind != after.kind or "using" in (before.qualifiers, after.qualifiers):
        if (before.kind, before.type) != (after.kind, after.type):
            fits = "alias" in (before.kind, after.kind) or "generated" in (before.kind, after.kind)
            yield "none" if fits else "source", f"it is now declared as {after.display}"
        return
    for level in ("private", "protected"):
        if level in after.flags - before.flags and "private" not in before.flags:
            yield "source", f"it is now {level}"
    if before.kind != "enumerator":
        gained = after.flags - before.flags - (set() if before.parameters else {"explicit"})
        for flag in sorted(gained & _FLAGS.keys()):
            yield _FLAGS[flag][1], f"it is now {_FLAGS[flag][0]}"
        for flag in sorted((before.flags - after.flags) & _FLAGS.keys()):
            yield _FLAGS[flag][2], f"it is no longer {_FLAGS[flag][0]}"
    elif "scoped" in after.flags - before.flags:
        yield "source", "it must now be qualified with its enum"
    yield from (("binary", f"it is no longer {t}") for t in sorted(before.traits - after.traits))
    yield from (("binary", f"it is now {t}") for t in sorted(after.traits - before.traits))
    yield from _template(before, after)
    if before.kind in CALLABLES:
        yield from _signature(before, after)
    elif before.kind == "class":
        yield from _class(before, after)
    elif before.kind == "macro":
        yield from _macro(before, after)
    elif not same_type(before.type, after.type):
        yield "binary" if before.kind == "enum" else "source", "its type changed"
    elif before.body != after.body:
        yield _value(before, after)


def _template(before: Declaration, after: Declaration) -> Iterator[Finding]:
    old, new = (
        tuple(p for p in found.template if "enable_if" not in p and " requires " not in p)
        for found in (before, after)
    )
    if _same_types(old, new):
        if not _same_types(before.template, after.template):
            yield "none", "its constraints changed"
        return
    kept = len(new) >= len(old) and all(
        same_type(a, b) or same_type(a, b.partition(" = ")[0])
        for a, b in zip(old, new, strict=False)
    )
    optional = all(" = " in extra or "..." in extra for extra in new[len(old) :])
    fits = kept and optional and (old or before.kind in CALLABLES)
    yield "none" if fits else "source", "its template parameters changed"


def _signature(before: Declaration, after: Declaration) -> Iterator[Finding]:
    old, new = before.parameters or (), after.parameters or ()
    if not same_overload(before, after):
        what = "its qualifiers changed" if _same_types(old, new) else "its parameters changed"
        if not still_callable(before, after):
            yield "source", what
        elif "virtual" in before.flags:
            yield "source", f"{what}: calls still compile, but overrides must follow"
        else:
            yield "none" if after.body else "binary", f"{what}, but calls still compile"
    if not same_type(before.type, after.type):
        harmless = before.type == "void" and "virtual" not in before.flags
        yield "none" if harmless else "source", "its return type changed"
    was, now = (
        dict(enumerate(d.defaults, len(d.parameters or ()) - len(d.defaults)))
        for d in (before, after)
    )
    if len(new) >= len(old):
        for index, default in was.items():
            if index not in now:
                yield "source", f"parameter {index + 1} has lost its default"
            elif not same_type(default, now[index]):
                yield "meaning", f"the default of parameter {index + 1} changed"
    if len(old) == len(new) and now.keys() - was.keys():
        yield "none", "a parameter has gained a default"
    only_declared = not (before.body or before.template or before.flags & _NO_SYMBOL)
    if only_declared and after.body.strip():
        yield "binary", "it is now defined in the header, so the library may not export it"
    elif before.body.strip() != after.body.strip():
        yield "none", "its body changed"


def _as_passed(parameters: tuple[str, ...]) -> tuple[str, ...]:
    """A caller cannot tell `T` from `const T &`."""
    return tuple(re.sub(r"^const (.*[^&*]) &$", r"\1", parameter) for parameter in parameters)


def _class(before: Declaration, after: Declaration) -> Iterator[Finding]:
    lost = [a for a in before.bases if not any(same_type(a, b) for b in after.bases)]
    if lost:
        yield "source", f"it no longer derives directly from {compact(' , '.join(lost))}"
    elif not _same_types(before.bases, after.bases):
        yield "binary", "its bases changed"
    (types, names, slots, overloads), (new_types, new_names, new_slots, new_overloads) = (
        found.body.replace(f"~{found.short_name}", "~").split("\n") for found in (before, after)
    )
    if not same_type(types, new_types) or _reordered(names, new_names):
        yield "binary", "its fields changed"
    if slots != new_slots or _reordered(overloads, new_overloads):
        yield "binary", "its virtual table changed"


def _reordered(before: str, after: str) -> bool:
    """Whether a member that both lists have is at another position."""
    old, new = ({name: i for i, name in enumerate(side.split(" ; "))} for side in (before, after))
    return any(new.get(name, position) != position for name, position in old.items())


def _macro(before: Declaration, after: Declaration) -> Iterator[Finding]:
    if before.parameters != after.parameters:
        old = before.parameters
        fits = old is not None and after.parameters is not None and after.accepts(len(old))
        if not fits or ("..." in (old or ()) and "..." not in (after.parameters or ())):
            yield "source", "its parameters changed"
            return
    if before.body != after.body or before.parameters != after.parameters:
        if before.parameters is None and _LITERAL_ONLY.fullmatch(f"{before.body} {after.body}"):
            yield _value(before, after)
        else:
            yield "meaning", "its expansion changed"


def _value(before: Declaration, after: Declaration) -> Finding:
    if before.kind == "enumerator":
        if "explicit" in before.flags & after.flags:
            return "meaning", "its value changed"
        return "binary", "its value shifted"
    if before.kind == "generated":
        return "none", "its arguments changed"
    is_constant = (
        before.kind != "field" or before.type.startswith("const") or "static" in before.flags
    )
    # A release's own number is expected to change.
    name = " ".join(_NAME_PARTS.findall(before.short_name)).lower()
    expected = _VERSION_NAME.search(name) or not is_constant
    return "none" if expected else "meaning", "its value changed"
