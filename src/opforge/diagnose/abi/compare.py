"""Pairs the declarations of two releases, and says what became of each."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from opforge.diagnose.abi.effects import judge, same_overload, same_type, still_callable
from opforge.diagnose.abi.model import CALLABLES, TYPES, Change, Declaration

MAX_CANDIDATES = 200
"""Of names that might be one renamed. Past this a guess is worth little, and slow."""

Groups = dict[str, list[Declaration]]


@dataclass
class Comparison:
    old: Groups
    new: Groups
    moved_headers: Mapping[str, str]
    includes: Callable[[str, str], bool]
    """Whether, in the new release, the first header brings in the second."""
    _renamed: dict[str, str] = field(default_factory=dict)
    _whole: set[str] = field(default_factory=set)
    """Types that came or went as a whole, whose members need no mention."""

    def changes(self) -> Iterator[Change]:
        # Types come first, so that a renamed class's members are compared with its successor's.
        paired: set[int] = set()
        yield from self._compare(lambda found: found.kind in TYPES, paired)
        yield from self._compare(lambda found: found.kind not in TYPES, paired)

    def _compare(self, wanted: Callable[[Declaration], bool], paired: set[int]) -> Iterator[Change]:
        lost: list[Declaration] = []
        for group in self.old.values():
            if befores := [found for found in group if wanted(found)]:
                afters = self.new.get(self._new_name(befores[0]), [])
                for before, after in self._pair(befores, afters):
                    if after is None:
                        lost.append(before)
                    else:
                        paired.add(id(after))
                        yield from self._survivor(before, after)
        lost_names = {self._new_name(found) for found in lost}
        fresh = [
            found
            for name, group in self.new.items()
            for found in group
            if wanted(found) and id(found) not in paired
            if not self._is_a_copy(found, group, paired) or name in lost_names
        ]
        for before, after in self._successors(lost, fresh):
            if before.kind in TYPES:
                self._renamed[before.name] = after.name
            paired.update((id(before), id(after)))
            if self._new_name(before, own=False) != after.name:
                change = judge(before, after)
                moved = before.short_name == after.short_name
                detail = change.detail if change else ""
                if _is_interface(before):
                    yield Change("moved" if moved else "renamed", before, after, "source", detail)
            else:
                yield from self._survivor(before, after)
        lost, fresh = ([d for d in group if id(d) not in paired] for group in (lost, fresh))
        self._whole.update(d.name for d in lost if d.kind in TYPES and d.name not in self.new)
        self._whole.update(d.name for d in fresh if d.kind in TYPES and d.name not in self.old)
        yield from (self._removal(found) for found in lost if self._is_worth_telling(found))
        yield from (_addition(found) for found in fresh if self._is_worth_telling(found))

    def _is_worth_telling(self, found: Declaration) -> bool:
        return _is_interface(found) and found.owner not in self._whole

    def _is_a_copy(self, found: Declaration, group: list[Declaration], paired: set[int]) -> bool:
        return any(id(other) in paired and same_overload(found, other) for other in group)

    def _new_name(self, found: Declaration, *, own: bool = True) -> str:
        if own and found.kind in TYPES and found.name in self._renamed:
            return self._renamed[found.name]
        if (owner := self._renamed.get(found.owner)) is None:
            return found.name
        old, new = found.owner.rpartition("::")[2], owner.rpartition("::")[2]
        special = {old: new, f"~{old}": f"~{new}"}
        return f"{owner}::{special.get(found.short_name, found.short_name)}"

    def _home(self, found: Declaration) -> str:
        return self.moved_headers.get(found.file, found.file)

    def _pair(
        self, befores: list[Declaration], afters: list[Declaration]
    ) -> Iterator[tuple[Declaration, Declaration | None]]:
        """Among declarations of one name. Headers may repeat one, so a partner may serve twice."""
        unmatched, taken = [], set()
        exact = defaultdict(list)
        for after in afters:
            exact[after.kind, after.parameters, after.qualifiers].append(after)
        for before in befores:
            home = self._home(before)
            same = exact.get((before.kind, before.parameters, before.qualifiers)) or [
                after for after in afters[:MAX_CANDIDATES] if same_overload(before, after)
            ]
            if same:
                after = max(
                    same,
                    key=lambda a: (
                        a.file == home,
                        a.template == before.template,
                        a.type == before.type,
                        a.body == before.body,
                        a.traits == before.traits,
                    ),
                )
                taken.add(id(after))
                yield before, after
            else:
                unmatched.append(before)
        spare = [after for after in afters[:MAX_CANDIDATES] if id(after) not in taken]
        only_choice = len(unmatched) == len(spare) == 1 and len(befores) == 1
        scored = sorted(
            (
                (_likeness(before, after), i, j)
                for i, before in enumerate(unmatched[:MAX_CANDIDATES])
                for j, after in enumerate(spare)
            ),
            key=lambda row: -row[0],
        )
        partners: dict[int, int] = {}
        for score, i, j in scored:
            if (score >= 0.6 or only_choice) and i not in partners and j not in partners.values():
                partners[i] = j
        for i, before in enumerate(unmatched):
            # An overload may have been folded into another, which has gained a default.
            others = afters[:MAX_CANDIDATES] if before.kind in CALLABLES else []
            heirs = (a for a in others if a.kind in CALLABLES and still_callable(before, a))
            fallback = next(heirs, None)
            fallback = fallback or next((a for a in spare if a.qualifiers == "using"), None)
            yield before, spare[partners[i]] if i in partners else fallback

    def _survivor(self, before: Declaration, after: Declaration) -> Iterator[Change]:
        if before.kind in TYPES and after.kind == "alias":
            self._follow_alias(before, after)
        if before.bases != after.bases:  # A base may still be one, at a remove.
            ancestors = {name.rpartition("::")[2] for name in self._ancestors(after.name)}
            kept = [base for base in before.bases if base.rpartition(" ")[2] in ancestors]
            after = after._replace(bases=tuple(dict.fromkeys([*after.bases, *kept])))
        if before.owner in self._renamed:
            after_name, old_name = (n.rpartition("::")[2] for n in (after.owner, before.owner))
            spelt = _respelt(before, old_name, after_name)
            change = judge(spelt, after)
            yield from [replace(change, before=before)] if change and change.before else []
        elif change := judge(before, after):
            yield change
        if not before.owner and after.file != (home := self._home(before)):
            if self.includes(home, after.file):
                yield Change("moved", before, after, "none", "its old header still brings it in")
            else:
                yield Change("moved", before, after, "source")

    def _follow_alias(self, before: Declaration, alias: Declaration) -> None:
        if (known := self._look_up(alias.type, alias.name)) in self.new and known != alias.name:
            self._renamed[before.name] = known
        else:
            self._whole.add(before.name)

    def _successors(
        self, lost: list[Declaration], fresh: list[Declaration]
    ) -> Iterator[tuple[Declaration, Declaration]]:
        """What lives on under another name, or in another namespace."""
        nearby, namesakes = defaultdict(list), defaultdict(list)
        for after in fresh:
            if after.name not in self.old and after.owner not in self._whole:
                nearby[after.kind, after.scope, after.file].append(after)
                namesakes[after.kind, after.short_name].append(after)
        old_members, new_members = _members(self.old, lost), _members(self.new, fresh)
        scored = []
        for before in lost:
            name = self._new_name(before)
            if name in self.new or before.owner in self._whole:
                continue
            others = nearby[before.kind, before._replace(name=name).scope, self._home(before)]
            if not before.owner or before.kind in TYPES:
                others = others + namesakes[before.kind, before.short_name]
            for after in others if len(others) <= MAX_CANDIDATES else ():
                members = old_members[before.name], new_members[after.name]
                if score := _succession(before, after, *members):
                    scored.append((score + (after.file == self._home(before)), before, after))
        taken: set[int] = set()
        for _, before, after in sorted(scored, key=lambda row: (len(row[1].owner), -row[0])):
            if id(before) not in taken and id(after) not in taken:
                taken.update((id(before), id(after)))
                yield before, after

    def _removal(self, found: Declaration) -> Change:
        name = self._new_name(found)
        owner = name[: -len(found.short_name) - 2]
        if found.owner and (heir := self._inherited(found, owner)):
            return Change("moved", found, heir, "none", "it is now inherited")
        if "override" in found.flags:
            return Change("removed", found, None, "none", "it only overrode a base's method")
        if found.short_name.startswith("~") or "deleted" in found.flags:
            return Change("removed", found, None, "none")
        detail = "other overloads remain" if name in self.new else ""
        old_bases = " ".join(b for d in self.old.get(found.owner, ()) for b in d.bases).split()
        for base in self._ancestors(owner) if found.owner else ():
            if base not in self.new and base.rpartition("::")[2] not in old_bases:
                detail = f"unless it is now inherited from {base}"
        return Change("removed", found, None, "source", detail, "private" in found.flags)

    def _inherited(self, member: Declaration, owner: str) -> Declaration | None:
        for ancestor in self._ancestors(owner):
            for other in self.new.get(f"{ancestor}::{member.short_name}", ()):
                if same_overload(member, other) and "private" not in other.flags:
                    return other
        return None

    def _ancestors(self, name: str) -> list[str]:
        """A class's bases in the new release, then theirs, as far as the changed headers tell."""
        lineage = [name]
        for heir in lineage:
            for base in (base for found in self.new.get(heir, ()) for base in found.bases):
                known = self._look_up(base.partition("<")[0], heir)
                if known not in lineage and len(lineage) < MAX_CANDIDATES:
                    lineage.append(known)
        return lineage[1:]

    def _look_up(self, spelling: str, user: str) -> str:
        """The full name of a type that this declaration mentions; as spelt, if it is not found."""
        spelt, scope = spelling.replace(" ", "").removeprefix("::"), user.split("::")
        names = ("::".join([*scope[:count], spelt]) for count in reversed(range(len(scope))))
        return next((name for name in names if name in self.new and name != user), spelt)


def by_name(declarations: Iterable[Declaration]) -> Groups:
    groups = defaultdict(list)
    for found in declarations:
        if found.kind != "directive":
            groups[found.name].append(found)
    return dict(groups)


def _is_interface(found: Declaration) -> bool:
    """A private virtual method can still be overridden."""
    return "private" not in found.flags or "virtual" in found.flags


def _addition(found: Declaration) -> Change:
    if "pure" in found.flags:
        return Change("added", None, found, "source", "subclasses must now define it", True)
    return Change("added", None, found, "none")


def _respelt(member: Declaration, old: str, new: str) -> Declaration:
    """A member as it would read had its class always had its new name."""

    def respell(text: str) -> str:
        return " ".join(new if word == old else word for word in text.split(" "))

    parameters = member.parameters and tuple(map(respell, member.parameters))
    return member._replace(
        parameters=parameters, type=respell(member.type), body=respell(member.body)
    )


def _members(groups: Groups, among: list[Declaration]) -> defaultdict[str, set[str]]:
    owners = {found.name for found in among if found.kind in TYPES}
    members = defaultdict(set)
    for found in (found for group in groups.values() for found in group) if owners else ():
        if found.owner in owners and not found.owner.endswith(found.short_name.lstrip("~")):
            members[found.owner].add(found.short_name)
    return members


def overlap(first: Iterable[str], second: Iterable[str]) -> float:
    """From 0 to 1: how much two bags of words share."""
    ours, theirs = Counter(first), Counter(second)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


def _likeness(before: Declaration, after: Declaration) -> float:
    """How likely it is that one overload was edited into another."""
    if before.kind != after.kind:
        return 0.6
    if before.kind in CALLABLES and still_callable(before, after):
        return 1
    return overlap(
        *(" ".join([*(d.parameters or ()), d.qualifiers]).split() for d in (before, after))
    )


def _succession(before: Declaration, after: Declaration, old: set[str], new: set[str]) -> float:
    """How likely it is that one became the other: 0 without good evidence."""
    if before.short_name == after.short_name:
        if before.kind in TYPES:
            return 1 + overlap(old, new) if old == new or overlap(old, new) >= 0.5 else 0
        return 2 if same_overload(before, after) else 0
    alike = same_type(before.type, after.type) and len(before.parameters or ()) == len(
        after.parameters or ()
    )
    if before.kind == "generated" or not (alike and same_overload(before, after)):
        return 0
    if before.kind in TYPES:
        shared, evidence = overlap(old, new), 6 * len(old)
    else:
        words = before.body.split(), after.body.split()
        shared = 1.0 if words[0] == words[1] else overlap(*words)
        evidence = len(words[0]) + 4 * len(before.parameters or ())
    if shared < 0.75:
        return 0
    spelling = difflib.SequenceMatcher(
        None, before.short_name[:200], after.short_name[:200]
    ).ratio()
    # The less there is to a declaration, the more alike the names must be.
    needed = 0.8 if evidence < 12 else 0.5 if shared < 1 or not (before.body or old) else 0
    return shared * spelling + 0.01 if spelling >= needed else 0
