"""Folds a log's errors into the few causes that they follow from."""

from dataclasses import dataclass, field

from opforge.explain.diagnostic import Diagnostic, Place, Severity
from opforge.explain.rules import Match
from opforge.explain.rules.kernel_fixes import KERNEL_FIXES
from opforge.explain.rules.owners import entry, own_place, owner

MAX_CAUSES = 20
"""Past this many, the errors of one kind, or those that no rule knows, are one cause."""
_MAX_EVIDENCE = 8


@dataclass(frozen=True)
class Cause:
    kind: str
    summary: str
    fix: str
    count: int
    """Its errors, those that follow from it included."""
    evidence: list[str]
    """Whole lines of the log. The first is the first error."""
    own_code: bool | None
    """Whether any of its errors is in the user's code; None if they have no place in a source."""
    excerpts: list[list[str]]
    """The first error, then those that need a correction of their own, each with its source."""
    where: str
    """Whose headers the errors are in, and the user's line that leads there."""
    kernel_fix: str
    """The fix in terms of build.toml, if there is one."""


@dataclass(eq=False)
class Group:
    """A cause, while its errors are still being collected."""

    match: Match | None
    excerpts: list[list[str]]
    where: str
    compiled: bool
    """Its first error has a place in a source file."""
    only_echo: bool
    """Its first line says that a step failed, but not why."""
    count: int = 0
    evidence: list[str] = field(default_factory=list)
    units: set[str] = field(default_factory=set)
    places: set[Place] = field(default_factory=set)
    own_places: set[Place] = field(default_factory=set)
    library_files: set[str] = field(default_factory=set)

    @classmethod
    def starting_with(cls, diagnostic: Diagnostic, match: Match | None) -> "Group":
        compiled, only_echo = diagnostic.place is not None, diagnostic.severity is Severity.ECHO
        return cls(match, [_excerpt(diagnostic)], _where(diagnostic), compiled, only_echo)

    def add(self, diagnostic: Diagnostic, unit: str = "") -> "Group":
        self.count += 1
        self._cite(diagnostic, limit=_MAX_EVIDENCE)
        if place := diagnostic.place:
            if own := own_place(diagnostic):
                distinct = self.count > 1 and self.vague and own not in self.own_places
                if distinct and len(self.excerpts) < _MAX_EVIDENCE:
                    self.excerpts.append(_excerpt(diagnostic))
                self.own_places.add(own)
            self.units.add(unit)
            self.places.add(place)
            if owner(place.file):
                self.library_files.add(place.file)
        return self

    @property
    def vague(self) -> bool:
        return self.match is None or self.match.rule.symptom

    def explain(self, diagnostic: Diagnostic, match: Match) -> None:
        """A later error has told what the earlier ones come from."""
        self.match = match
        self._cite(diagnostic, limit=2 * _MAX_EVIDENCE)

    def _cite(self, diagnostic: Diagnostic, limit: int) -> None:
        for line in [diagnostic.line, *diagnostic.body[:6]]:
            if len(self.evidence) < limit and line not in self.evidence:
                self.evidence.append(line)

    def cause(self) -> Cause:
        if match := self.match:
            advice = match.rule.kind, match.fill(match.rule.summary), match.fix
        else:
            advice = "unknown", *_no_advice(self)
        own_code = bool(self.own_places) if self.compiled else None
        kernel_fix = match.fill(KERNEL_FIXES.get(match.rule.kind, "")) if match else ""
        return Cause(
            *advice, self.count, self.evidence, own_code, self.excerpts, self.where, kernel_fix
        )


class Causes:
    """Takes diagnostics in the log's order."""

    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._by_subject: dict[tuple[str, str], Group] = {}
        self._units: dict[str, str] = {}
        self._stray: Group | None = None
        self._echo: Group | None = None
        self._warning: Group | None = None
        self._last_resort: Group | None = None
        self._marked = False

    def add(self, diagnostic: Diagnostic, match: Match | None) -> Group | None:
        """The group that counted it, if it is an error."""
        severity = diagnostic.severity
        if severity is Severity.ECHO:
            self._units.pop(diagnostic.job, None)
            self._echo = self._echo or Group.starting_with(diagnostic, None).add(diagnostic)
            if match is None or (match.rule.symptom and self._groups):
                return None
        if severity is Severity.WARNING:
            if match and match.rule.warns and not self._warning:
                self._warning = Group.starting_with(diagnostic, match).add(diagnostic)
            return None
        unmarked = severity is Severity.PLAIN and match is None
        if unmarked and (self._groups or not (diagnostic.complains and diagnostic.fatal)):
            return None
        self._marked |= severity is Severity.ERROR and not diagnostic.line.endswith("not found")
        unit = self._unit(diagnostic)
        group = self._explained(diagnostic, match, unit) if match else self._other(diagnostic, unit)
        return group.add(diagnostic, unit)

    def ranked(self, ends_well: bool) -> list[Cause]:
        """In the log's order, except that an unexplained line from some script comes last."""
        if ends_well and not self._marked and not self._echo:
            return []  # Only probes complained.
        rest = [None if self._groups else self._last_resort, self._stray]
        groups = [*self._groups, *filter(None, rest)]
        if self._warning and not self._groups:
            groups.append(self._warning)
        elif self._warning and groups[0].match and groups[0].vague and not groups[0].compiled:
            groups.insert(0, self._warning)  # A failed import was caught, and this followed.
        return [group.cause() for group in groups or filter(None, [self._echo])]

    def _unit(self, diagnostic: Diagnostic) -> str:
        if diagnostic.place is None:
            return ""
        if unit := diagnostic.unit:
            self._units[diagnostic.job] = unit
        return self._units.get(diagnostic.job, "")

    def _explained(self, diagnostic: Diagnostic, match: Match, unit: str) -> Group:
        rule = match.rule
        if rule.last_resort:
            self._last_resort = self._last_resort or Group.starting_with(diagnostic, match)
            return self._last_resort
        subject = rule.kind, match.facts[rule.each]
        if subject not in self._by_subject and len(self._by_subject) >= MAX_CAUSES:
            subject = rule.kind, ""
        if group := self._by_subject.get(subject) or self._by_subject.get((rule.follows, "")):
            if group.vague and not rule.symptom:
                group.explain(diagnostic, match)
            return group
        if rule.symptom and (earlier := self._origin(diagnostic, unit)) and earlier.match:
            return earlier
        if rule.symptom and not diagnostic.place and self._groups:
            return self._groups[-1]
        group = self._foreshadowed(diagnostic, match, unit) or self._open(diagnostic, match)
        return self._by_subject.setdefault(subject, group)

    def _foreshadowed(self, diagnostic: Diagnostic, match: Match, unit: str) -> Group | None:
        """Errors in a library's headers often come before the one that names their cause."""
        if not (match.rule.spreads and diagnostic.place) or match.facts["header"]:
            return None
        for group in self._groups:
            if group.vague and unit in group.units and not group.own_places:
                if group.match is None or not match.rule.symptom:
                    group.explain(diagnostic, match)
                return group
        return None

    def _other(self, diagnostic: Diagnostic, unit: str) -> Group:
        if diagnostic.place:
            return self._origin(diagnostic, unit) or self._open(diagnostic, None)
        if self._groups:
            return self._groups[-1]
        if diagnostic.from_compiler:
            return self._open(diagnostic, None)
        if self._stray is None:
            self._stray = Group.starting_with(diagnostic, None)
        elif diagnostic.line not in self._stray.excerpts[0]:
            self._stray.excerpts[1:] = [_excerpt(diagnostic)]  # Either end may be the decisive one.
        return self._stray

    def _origin(self, diagnostic: Diagnostic, unit: str) -> Group | None:
        """The earlier cause that a compiler's error follows from."""
        if (place := diagnostic.place) is None:
            return None
        files = {place.file, *(noted.file for noted, _, _ in diagnostic.notes)}
        for group in reversed(self._groups):
            if place in group.places:
                return group
            if unit in group.units:
                if group.match is None or group.match.rule.spreads:
                    return group
                if files & group.library_files and not own_place(diagnostic):
                    return group
        return None

    def _open(self, diagnostic: Diagnostic, match: Match | None) -> Group:
        unknown = [group for group in self._groups if group.match is None]
        if match is None and len(unknown) >= MAX_CAUSES:
            return unknown[-1]
        self._groups.append(Group.starting_with(diagnostic, match))
        return self._groups[-1]


def _excerpt(diagnostic: Diagnostic) -> list[str]:
    """The message, the source that it quotes, and the user's line that asked for the template."""
    if diagnostic.says_little:
        return [*diagnostic.lead_up, diagnostic.line, *diagnostic.body[:3]]
    asked = [line for place, line in diagnostic.instantiations.items() if not owner(place.file)]
    return [diagnostic.line, *diagnostic.body[:3], *diagnostic.quote, *asked[:1]]


def _where(diagnostic: Diagnostic) -> str:
    if not diagnostic.place or not (library := owner(diagnostic.place.file)):
        return ""
    if place := own_place(diagnostic):
        return f"in {library}'s headers, because of {place}"
    place = entry(diagnostic)
    return f"in {library}'s headers" + (f", included from {place}" if place else "")


def _no_advice(group: Group) -> tuple[str, str]:
    first = " ".join(group.evidence[: 1 if group.compiled else 3])
    summary = f"No rule knows this error: {first if len(first) <= 300 else first[:297] + '...'}"
    if group.only_echo:
        return summary, "This says only that a step failed. Save the whole output (pip install -v)."
    return summary, "Start with this error; later ones often follow from it."
