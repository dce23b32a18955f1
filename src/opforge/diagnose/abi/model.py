"""What a header declares, how two releases differ, and what stops a binary from loading."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "header",
    "class",
    "enum",
    "enumerator",
    "function",
    "method",
    "variable",
    "field",
    "alias",
    "macro",
    "generated",
    "directive",
]
"""`generated` is what a macro call seems to declare, and `directive` is a `using namespace`."""

Effect = Literal["source", "meaning", "binary", "none"]
"""Code may no longer compile; may compile to something else; must be rebuilt; or is unaffected."""
EFFECTS: tuple[Effect, ...] = ("source", "meaning", "binary", "none")

TYPES = ("class", "enum")
CALLABLES = ("function", "method")


class Declaration(NamedTuple):
    """Every text but `display` is tokens joined by spaces, with parameters' names left out."""

    kind: Kind
    name: str
    """With its namespaces and classes."""
    display: str = ""
    parameters: tuple[str, ...] | None = None
    defaults: tuple[str, ...] = ()
    """Those of the last parameters."""
    type: str = ""
    """What it returns, holds or stands for."""
    qualifiers: str = ""
    """What else tells overloads apart: const, &&, a specialisation's arguments."""
    template: tuple[str, ...] = ()
    flags: frozenset[str] = frozenset()
    """Such as static, virtual, pure, final, deleted, explicit, scoped, private."""
    body: str = ""
    """A definition, a value, or a class's layout."""
    bases: tuple[str, ...] = ()
    owner: str = ""
    """The class or enum that it is a member of."""
    file: str = ""
    line: int = 0
    traits: frozenset[str] = frozenset()
    """What else decides its layout or symbol, such as `packed` or `extern "C"`."""

    @property
    def short_name(self) -> str:
        return self.name[len(self.scope) :].removeprefix("::")

    @property
    def scope(self) -> str:
        head, operator, _ = self.name.partition("operator ")
        return (head if operator else self.name).rpartition("::")[0]

    def accepts(self, argument_count: int) -> bool:
        if self.parameters is None:
            return True
        variadic = any(parameter.endswith("...") for parameter in self.parameters)
        most = len(self.parameters)
        least = most - len(self.defaults) - variadic
        return least <= argument_count and (variadic or argument_count <= most)


class Unparsed(NamedTuple):
    file: str
    line: int
    text: str
    hides_more: bool = False
    """Whether `text` describes the trouble, which may have hidden any amount of code."""


@dataclass(frozen=True)
class Header:
    declarations: tuple[Declaration, ...]
    unparsed: tuple[Unparsed, ...]


@dataclass(frozen=True)
class Change:
    change: Literal["removed", "added", "changed", "moved", "renamed"]
    before: Declaration | None
    after: Declaration | None
    effect: Effect
    detail: str = ""
    subclasses_only: bool = False
    """Whether it harms only code that derives from the class."""

    @property
    def subject(self) -> Declaration:
        subject = self.before or self.after
        assert subject is not None
        return subject

    @property
    def breaking(self) -> bool:
        return self.effect != "none"


@dataclass(frozen=True)
class Use:
    path: str
    line: int
    text: str
    change: Change


@dataclass(frozen=True)
class Problem:
    kind: str
    detail: str
    fix: str
