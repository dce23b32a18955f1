"""The rules, which are the TOML files beside this one, and how they are applied.

A rule has a `kind`, a `summary`, a `fix`, and conditions under `when` and `unless`. A condition
names a fact (see facts.py) and gives a pattern, or a list of which one must match. A pattern's
named groups become facts too, and it may use the phrases in phrases.py. The first rule whose
conditions hold explains the error.

A wrong fix costs more than none, so a summary states only what the line proves. Where two causes
fit, it says "Either ..., or ...", and the fix gives the command that tells them apart.

In `summary` and `fix`, {name} is a fact, and {name:q} quotes it for a shell.
Text between « and » is left out when the log does not tell a name in it.
"""

import functools
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opforge import toml
from opforge.explain.rules.facts import Facts
from opforge.explain.rules.phrases import compile_pattern

_FILES = (
    "notices",
    "machine",
    "python",
    "ascend",
    "toolchain",
    "gpu",
    "framework",
    "cmake",
    "headers",
    "linking",
    "statements",
)
"""In the order in which they are tried: the particular before the general."""

_OPTIONAL = re.compile("«([^»]*)»")
_NAME = re.compile(r"\{(\w+)(:q)?\}")

Conditions = Mapping[str, list[re.Pattern[str]]]


@dataclass(frozen=True, eq=False)
class Rule:
    when: Conditions
    unless: Conditions
    kind: str = ""
    """Without one, the line is a harmless notice."""
    summary: str = ""
    fix: str = ""
    fix_if: Mapping[str, str] = field(default_factory=dict)
    """Fixes by the fact that calls for them. The first whose fact is known replaces `fix`."""
    each: str = ""
    """A fact. Errors that differ in it are separate causes; otherwise a kind is one cause."""
    spreads: bool = False
    """Unexplained errors in the same translation unit follow from this one."""
    symptom: bool = False
    """Other causes lead to this error too, so it is a cause only when none came before it."""
    last_resort: bool = False
    """The real error often comes after this one, so it is a cause only when there is no other."""
    follows: str = ""
    """A kind of cause that leads to this error too, which then belongs to it."""
    warns: bool = False
    """It is a cause even as a warning, in a log where nothing failed."""

    def match(self, facts: Facts) -> "Match | None":
        for name, patterns in self.when.items():
            if not (match := _search(patterns, facts[name])):
                return None
            facts = facts.knowing({key: text for key, text in match.groupdict().items() if text})
        if any(_search(patterns, facts[name]) for name, patterns in self.unless.items()):
            return None
        return Match(self, facts)


@dataclass(frozen=True)
class Match:
    rule: Rule
    facts: Facts

    @property
    def fix(self) -> str:
        particular = (fix for name, fix in self.rule.fix_if.items() if self.facts[name])
        return self.fill(next(particular, self.rule.fix))

    def fill(self, template: str) -> str:
        def optional(part: re.Match[str]) -> str:
            return part[1] if all(self.facts[name] for name, _ in _NAME.findall(part[1])) else ""

        def value(name: re.Match[str]) -> str:
            text = self.facts[name[1]]
            return shlex.quote(text) if name[2] else text

        return _NAME.sub(value, _OPTIONAL.sub(optional, template))


def first_match(facts: Facts) -> Match | None:
    return next(filter(None, (rule.match(facts) for rule in load_rules())), None)


@functools.cache
def load_rules() -> list[Rule]:
    texts = (Path(__file__).with_name(f"{name}.toml").read_text("utf-8") for name in _FILES)
    return [rule for text in texts for rule in parse_rules(text)]


def parse_rules(text: str) -> list[Rule]:
    return [_rule(**table) for table in toml.loads(text)["rule"]]


def _rule(when: dict[str, Any], unless: dict[str, Any] | None = None, **fields: Any) -> Rule:
    return Rule(when=_compile(when), unless=_compile(unless or {}), **fields)


def _compile(conditions: Mapping[str, str | list[str]]) -> Conditions:
    return {
        name: [compile_pattern(each) for each in ([given] if isinstance(given, str) else given)]
        for name, given in conditions.items()
    }


def _search(patterns: list[re.Pattern[str]], text: str) -> re.Match[str] | None:
    for pattern in patterns if text else ():
        if match := pattern.search(text):
            return match
    return None
