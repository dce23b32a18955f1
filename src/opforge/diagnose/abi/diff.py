"""Compares two releases, parsing only the headers that differ."""

import functools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opforge.diagnose.abi.compare import Comparison, by_name
from opforge.diagnose.abi.effects import same_overload
from opforge.diagnose.abi.model import EFFECTS, Change, Declaration, Unparsed
from opforge.diagnose.abi.parse import substance
from opforge.diagnose.abi.release import Release, parse_ahead, shared_start
from opforge.diagnose.abi.source import tokens

_CHANGE_ORDER = ("removed", "renamed", "changed", "moved", "added")


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    """The most harmful first."""
    unparsed: list[tuple[str, Unparsed]]
    """With "old" or "new". What reads the same on both sides is left out: it has not changed."""
    moved_headers: dict[str, str]


def diff(old: Release, new: Release) -> Diff:
    before, after = old.checksums, new.checksums
    gone = [name for name in before if name not in after]
    fresh = [name for name in after if name not in before]
    edited = [name for name in before if after.get(name, before[name]) != before[name]]
    edited = [name for name in edited if substance(old.read(name)) != substance(new.read(name))]
    moved = _copies(gone, old, new)
    gone, fresh = _unmoved(gone, fresh, moved)
    moved |= _near_copies(gone, fresh, old, new)
    gone, fresh = _unmoved(gone, fresh, moved)

    parse_ahead(
        [*((old, name) for name in edited + gone), *((new, name) for name in edited + fresh)]
    )
    moved |= _edited_moves(gone, fresh, old, new)
    reach = functools.lru_cache(maxsize=16)(lambda name: new.reach([name]))

    def includes(first: str, second: str) -> bool:
        return first in after and (second in new.included_by(first) or second in reach(first))

    comparison = Comparison(
        by_name(d for name in edited + gone for d in old.header(name).declarations),
        by_name(d for name in edited + fresh for d in new.header(name).declarations),
        moved,
        includes,
    )
    unparsed = _unparsed(old, edited + gone, new, edited + fresh)
    unsure = defaultdict(set)
    for side, statement in unparsed:
        unsure[side, statement.file].update(tokens(statement.text))
    changes, read = [], functools.lru_cache(maxsize=256)(new.read)
    for change in comparison.changes():
        subject = change.subject
        home = moved.get(subject.file, subject.file)
        # What the other side seems to declare in a way that could not be read has not come or gone.
        if change.change == "removed" and subject.short_name in unsure["new", home]:
            change = Change("changed", subject, None, "source", "its new form could not be parsed")
        elif change.change == "removed" and (
            kept := _declared_nearby(subject, home, old, new, read)
        ):
            change = Change("moved", subject, kept, "none", "its old header still brings it in")
        changes.append(change)
    changes += _header_changes(gone, fresh, moved)
    return Diff(sorted(changes, key=_order), unparsed, moved)


def _order(change: Change) -> tuple[int, int, bool, str, int]:
    subject = change.subject
    severity = EFFECTS.index(change.effect), _CHANGE_ORDER.index(change.change)
    return *severity, subject.kind != "header", subject.file, subject.line


def _header_changes(gone: list[str], fresh: list[str], moved: dict[str, str]) -> Iterator[Change]:
    def header(name: str) -> Declaration:
        return Declaration("header", name, file=name)

    gone, fresh = _unmoved(gone, fresh, moved)
    yield from (Change("moved", header(a), header(b), "source") for a, b in moved.items())
    yield from (Change("removed", header(n), None, "source") for n in gone)
    yield from (Change("added", None, header(n), "none") for n in fresh)


def _nearness(first: str, second: str) -> int:
    """How much of their ends two paths share."""
    return shared_start(first.split("/")[::-1], second.split("/")[::-1])


def _copies(gone: list[str], old: Release, new: Release) -> dict[str, str]:
    """Headers that are elsewhere, byte for byte."""
    holders, named_holders = defaultdict(list), defaultdict(list)
    for name, checksum in new.checksums.items():
        holders[checksum].append(name)
        named_holders[checksum, posixpath.basename(name)].append(name)
    moved = {}
    for name in gone:
        checksum = old.checksums[name]
        namesakes = named_holders[checksum, posixpath.basename(name)]
        sole = holders[checksum] if len(holders[checksum]) == 1 and checksum[0] else []
        if found := namesakes or [other for other in sole if other not in old.entries]:
            moved[name] = max(found[:200], key=lambda n: (n not in old.entries, _nearness(name, n)))
    return moved


def _near_copies(gone: list[str], fresh: list[str], old: Release, new: Release) -> dict[str, str]:
    """Headers that are elsewhere under the same name, with only their includes or guard mended."""
    wanted, holders = {posixpath.basename(name) for name in gone}, defaultdict(list)
    for name in fresh:
        if (base := posixpath.basename(name)) in wanted:
            holders[base, substance(new.read(name))].append(name)
    return {
        name: max(found[:200], key=lambda other: _nearness(name, other))
        for name in gone
        if (found := holders.get((posixpath.basename(name), substance(old.read(name)))))
    }


def _unmoved(
    gone: list[str], fresh: list[str], moved: dict[str, str]
) -> tuple[list[str], list[str]]:
    arrived = set(moved.values())
    return [name for name in gone if name not in moved], [n for n in fresh if n not in arrived]


def _edited_moves(gone: list[str], fresh: list[str], old: Release, new: Release) -> dict[str, str]:
    """A new header succeeds an old one if it declares most of the same, or some under its name."""

    def names(release: Release, name: str) -> set[str]:
        return {d.name for d in release.header(name).declarations if not d.owner and d.name}

    declared = {name: names(new, name) for name in fresh}
    homes, namesakes = defaultdict(list), defaultdict(list)
    for name in fresh:
        namesakes[posixpath.basename(name)].append(name)
        for declaration in declared[name]:
            homes[declaration].append(name)
    gone_count = Counter(posixpath.basename(name) for name in gone)
    moved = {}
    for name in gone:
        own, base = names(old, name), posixpath.basename(name)
        votes = Counter(home for declaration in own for home in homes[declaration][:50])
        scores = {
            home: 2 * count / (len(own) + len(declared[home]))
            + 0.5 * (posixpath.basename(home) == base)
            for home, count in votes.items()
        }
        if len(namesakes[base]) == gone_count[base] == 1:
            short = (
                {n.rpartition("::")[2] for n in side}
                for side in (own, declared[namesakes[base][0]])
            )
            if not own or set.intersection(*short):
                scores.setdefault(namesakes[base][0], 0.6)
        best = max(
            sorted(scores), key=lambda home: (scores[home], _nearness(name, home)), default=""
        )
        if best and scores[best] > 0.5:
            moved[name] = best
    return moved


def _declared_nearby(
    found: Declaration, home: str, old: Release, new: Release, read: Callable[[str], bytes]
) -> Declaration | None:
    """Its twin in an unchanged header that its own header includes: it was declared twice."""
    if found.owner or home not in new.entries:
        return None
    for name in new.included_by(home):
        unchanged = old.checksums.get(name) == new.checksums[name]
        if unchanged and found.short_name.encode() in read(name):
            for other in new.header(name).declarations:
                if other.name == found.name and same_overload(found, other):
                    return other
    return None


def _unparsed(
    old: Release, old_names: list[str], new: Release, new_names: list[str]
) -> list[tuple[str, Unparsed]]:
    sides = {
        side: [
            (u, "".join(tokens(u.text))) for name in names for u in release.header(name).unparsed
        ]
        for side, release, names in (("old", old, old_names), ("new", new, new_names))
    }
    shared = set.intersection(
        *({key for u, key in side if not u.hides_more} for side in sides.values())
    )
    return [(side, u) for side, found in sides.items() for u, key in found if key not in shared]
