"""Finds the lines of a user's sources that an upgrade harms.

Names are looked up much as a compiler would, through namespaces, aliases and base classes, in the
headers that each file includes. Nothing is compiled, so where a type is unclear the line is listed.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opforge.diagnose.abi.diff import Diff
from opforge.diagnose.abi.effects import same_overload
from opforge.diagnose.abi.mentions import Mention, UserFile
from opforge.diagnose.abi.model import CALLABLES, TYPES, Change, Declaration, Use
from opforge.diagnose.abi.release import HEADER_SUFFIXES, Release, parse_ahead, read_file, walk
from opforge.diagnose.abi.source import Include, word_set
from opforge.errors import Error

SOURCE_SUFFIXES = (
    *HEADER_SUFFIXES,
    *(".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu", ".hip", ".asc", ".xpu", ".mu", ".maca"),
)


_UNUSUAL_LENGTH = 8


def read_sources(paths: Sequence[Path], releases: Sequence[Path]) -> list[UserFile]:
    """A folder's C++ files, less the releases and the virtual environments that lie within it."""
    skipped = [os.path.realpath(path) + os.sep for path in releases]
    files: dict[str, Path] = {}
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            raise Error(f"{path} is not a file or folder", needs="C++ sources for --used-by")
        found = (
            [path]
            if path.is_file()
            else [
                file
                for file in walk(path, SOURCE_SUFFIXES)
                if "site-packages" not in file.relative_to(path).parts
                and not os.path.realpath(file).startswith(tuple(skipped))
            ]
        )
        if not found:
            raise Error(f"{path} has no C or C++ source", needs="C++ sources for --used-by")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return [UserFile(path, read_file(path)) for path in files.values()]


def find_uses(files: list[UserFile], difference: Diff, old: Release, new: Release) -> list[Use]:
    upgrade = _Upgrade(files, difference, old, new)
    uses = []
    for file in files:
        found = {(line, id(change)): change for line, change in _Search(file, upgrade).run()}
        for (line, _), change in sorted(found.items(), key=lambda item: item[0][0]):
            uses.append(Use(str(file.path), line, file.lines[line - 1].strip(), change))
    return uses


class _Upgrade:
    """What every file's search shares."""

    def __init__(self, files: list[UserFile], difference: Diff, old: Release, new: Release) -> None:
        self.old, self.new, self.moved = old, new, difference.moved_headers
        self.headers: dict[str, Change] = {}
        self.harmful: dict[str, list[Change]] = defaultdict(list)
        self._homes: dict[str, Declaration] = {}
        for change in difference.changes:
            if change.after and _only_moved(change):
                self._homes[change.after.name] = change.after
            if change.subject.kind == "header":
                self.headers[change.subject.name] = change
            elif change.effect in ("source", "meaning") and not _only_moved(change):
                self.harmful[change.subject.short_name].append(change)
        self._files: dict[str, list[UserFile]] = defaultdict(list)
        for file in files:
            self._files[file.path.name].append(file)
        self._view = functools.lru_cache(maxsize=8)(_View)

    def own_header(self, include: Include) -> UserFile | None:
        ending = "/" + os.path.normpath(include.path).replace("../", "")
        named = self._files.get(os.path.basename(ending), ())
        return next((f for f in named if os.path.abspath(f.path).endswith(ending)), None)

    def new_home(self, found: Declaration) -> Declaration | None:
        """Its declaration in the new release, if it has one."""
        name = self._homes[found.name].file if found.name in self._homes else found.file
        name = self.moved.get(name, name)
        declared = self.new.header(name).declarations if name in self.new.entries else ()
        return next((other for other in declared if other.name == found.name), None)

    def views(self, includes: Iterable[Include]) -> tuple["_View", "_View"]:
        """What these includes declare, before and after. Those of moved headers count as mended."""
        before, after = set[str](), set[str]()
        for include in includes:
            found = self.old.find(include)[:1]
            before.update(found)
            kept = {self.moved.get(name, name) for name in found} & self.new.entries.keys()
            after.update(kept or self.new.find(include)[:1])
        old_view = self._view(self.old, frozenset(before), None)
        return old_view, self._view(self.new, frozenset(after), self.old)


class _View:
    """The declarations that some includes bring in."""

    def __init__(self, release: Release, roots: frozenset[str], twin: Release | None) -> None:
        self.by_short_name: dict[str, list[Declaration]] = defaultdict(list)
        self.directives: dict[str, set[str]] = defaultdict(set)
        self.names: set[str] = set()
        headers = []
        for name in sorted(release.reach(roots)):
            same = twin and twin.checksums.get(name) == release.checksums[name]
            headers.append((twin if twin and same else release, name))
        parse_ahead(headers)
        for holder, name in headers:
            for found in holder.header(name).declarations:
                if found.kind == "directive":
                    self.directives[found.name].add(found.type)
                else:
                    self.by_short_name[found.short_name].append(found)
                    self.names.add(found.name)


class _Search:
    def __init__(self, file: UserFile, upgrade: _Upgrade) -> None:
        self.file, self.upgrade = file, upgrade
        self.unit, includes = [file], []
        for member in self.unit:
            for include in member.source.includes:
                if (own := upgrade.own_header(include)) is None:
                    includes.append(include)
                elif not any(own is other for other in self.unit):
                    self.unit.append(own)
        self.before, self.after = upgrade.views(includes)
        self.own: dict[str, list[Declaration]] = defaultdict(list)
        self.aliases: dict[str, str] = {}
        self.open, used = {""}, set[str]()
        for member in self.unit:
            opened, named, aliases = member.namespaces
            used |= named
            self.aliases |= aliases
            self.open.update(outer for name in opened for outer in _enclosing(name))
            for found in member.declarations:
                self.own[found.short_name].append(found)
        classes = (name for name, group in self.own.items() if group[0].kind == "class")
        self.classes = self.file.vocabulary.intersection(classes)
        for _ in range(2):  # `using namespace b` may follow `using namespace a`, and mean a::b.
            self.open |= {_join(outer, self.aliases.get(n, n)) for outer in self.open for n in used}
        self._lineage = functools.cache(self._trace_lineage)

    def run(self) -> Iterator[tuple[int, Change]]:
        upgrade = self.upgrade
        for include in self.file.source.includes:
            found = [] if upgrade.own_header(include) else upgrade.old.find(include)
            if found and not any(name in upgrade.new.entries for name in found):
                yield include.line, upgrade.headers[found[0]]
        harmful = {name: list(upgrade.harmful.get(name, ())) for name in self.file.vocabulary}
        for change in self._out_of_reach():
            harmful[change.subject.short_name].append(change)
        for mention in self.file.mentions(frozenset(name for name in harmful if harmful[name])):
            yield from ((mention.line, c) for c in harmful[mention.name] if self._harms(c, mention))
        yield from self._subclasses()

    def _out_of_reach(self) -> Iterator[Change]:
        """What still exists, but no longer comes with the headers that this file includes."""
        for name in self.file.vocabulary:
            told = {change.subject.name for change in self.upgrade.harmful.get(name, ())}
            for found in self.before.by_short_name.get(name, ()):
                is_free = not found.owner or found.kind == "enumerator"
                if is_free and found.name not in self.after.names and found.name not in told:
                    told.add(found.name)
                    now = self.upgrade.new_home(found)
                    if now is not None and found.kind != "generated":
                        detail = f"your includes no longer bring it in; include {now.file}"
                        yield Change("moved", found, now, "source", detail)

    def _subclasses(self) -> Iterator[tuple[int, Change]]:
        """Where a class derives from one that became final or has a new pure virtual method."""
        classes = [d for d in self.file.declarations if d.kind == "class" and d.bases]
        for changes in self.upgrade.harmful.values() if classes else ():
            for change in changes:
                after = change.after
                if not after or not change.subclasses_only:
                    continue
                base = after.short_name if after.kind == "class" else _last(after.owner)
                was_pure = change.before is not None and "pure" in change.before.flags
                must_define = "pure" in after.flags and not was_pure
                name = after.short_name
                for own in classes if must_define or after.kind == "class" else ():
                    lineage = self._lineage(own.short_name)
                    others = [*self.own[name], *self.after.by_short_name[name]]
                    defined = must_define and any(
                        _last(d.owner) in lineage and "pure" not in d.flags for d in others
                    )
                    if base in lineage and not defined:
                        yield own.line, change

    def _harms(self, change: Change, mention: Mention) -> bool:
        found = change.subject
        if change.before is None or (change.subclasses_only and found.kind == "class"):
            return False
        if found.kind == "class" and found.qualifiers:
            return False  # A specialisation, such as of std::hash, is not used by its name.
        twins = self.after.by_short_name.get(mention.name, ())
        if change.change == "removed" and any(
            found.kind == "generated" or (d.name == found.name and same_overload(found, d))
            for d in twins
        ):
            return False
        if found.kind == "macro":
            called = found.parameters is None or self.file.following(mention)[:1] == ["("]
            return called and not any(own.kind == "macro" for own in self.own[mention.name])
        if change.subclasses_only:
            return any(
                (d.file, d.line) == (str(self.file.path), mention.line)
                for d in self.own[mention.name]
                if _last(found.owner) in self._lineage(_last(d.owner))
            )
        if found.kind == "method" and mention.name == _last(found.owner):
            count = self.file.constructor_argument_count(mention)
            return (
                count is not None and self._names(found.owner, mention) and _breaks(change, count)
            )
        if found.kind in CALLABLES:
            count = self.file.argument_count(mention)
            declared_here = any(d.line == mention.line for d in self.own[mention.name])
            if count is not None and not (
                _breaks(change, count) or (declared_here and found.accepts(count))
            ):
                return False
        if found.kind == "enumerator" and found.owner:
            unscoped = found._replace(name=_join(found.owner.rpartition("::")[0], mention.name))
            if "scoped" not in found.flags and self._is_free_use(unscoped, mention):
                return True
            return (
                bool(mention.path)
                and _last(found.owner) in self._lineage(mention.path[-1])
                and "qualified" not in change.detail
            )
        if found.owner:
            return self._is_member_use(found, mention)
        return self._is_free_use(found, mention)

    def _is_free_use(self, found: Declaration, mention: Mention) -> bool:
        if mention.receiver is not None:
            return False
        if not mention.path:
            shadows = (d for d in self.own[mention.name] if d.qualifiers != "using")
            if any(d.name != found.name or d.kind not in CALLABLES for d in shadows):
                return False
            if found.kind not in (*TYPES, "alias") and self.file.types_of(mention.name):
                return False
        if self._names(found.name, mention) or self._is_sole_meaning(found, mention):
            return True
        if mention.path:
            return _last(found.scope) in self._lineage(mention.path[-1]) - {mention.path[-1]}
        # A call also looks in the namespaces of its arguments' types.
        types = {word for parameter in found.parameters or () for word in parameter.split()}
        return self.file.argument_count(mention) is not None and any(
            other.scope == found.scope
            for word in types & self.file.vocabulary
            for other in self.before.by_short_name.get(word, ())
        )

    def _is_sole_meaning(self, found: Declaration, mention: Mention) -> bool:
        """Whether nothing else bears so unusual a name: a macro may have opened its namespace."""
        spelt = "::".join([*mention.path, mention.name])
        others = (*self.own[mention.name], *self.before.by_short_name.get(mention.name, ()))
        return (
            len(mention.name) >= _UNUSUAL_LENGTH
            and not mention.name.islower()
            and found.name.endswith(f"::{spelt}")
            and all(other.name == found.name for other in others)
        )

    def _names(self, name: str, mention: Mention) -> bool:
        """Whether a mention, as it is qualified, can mean this name."""
        head, *rest = (*mention.path, mention.name)
        *path, last = (
            ["", *self.aliases[head].split("::"), *rest] if head in self.aliases else [head, *rest]
        )
        scopes = self.open if head in self.aliases or path[:1] != [""] else {""}
        for part in filter(None, path):
            scopes = {_join(scope, part) for scope in self._with_directives(scopes)}
        return any(_join(scope, last) == name for scope in self._with_directives(scopes))

    def _with_directives(self, scopes: set[str]) -> set[str]:
        """And the namespaces that these take in with `using namespace`, as torch does at."""
        for _ in range(3):
            scopes = scopes | {
                _join(outer, target)
                for scope in scopes
                for target in self.before.directives.get(scope, ())
                for outer in _enclosing(scope)
            }
        return scopes

    def _is_member_use(self, found: Declaration, mention: Mention) -> bool:
        owner = _last(found.owner)
        if mention.path:
            return owner in self._lineage(mention.path[-1])
        if mention.receiver in (None, "this"):
            heirs = {name for name in self.classes if owner in self._lineage(name)}
            own = [d for d in self.own[mention.name] if _last(d.owner) in heirs or not d.owner]
            if own:  # The user's own member hides it, and is harmed only as an override.
                return "virtual" in found.flags and any(d.line == mention.line for d in own)
            return bool(heirs) and not self.file.types_of(mention.name)
        if types := self._types_of(mention.receiver or ""):
            return any(owner in self._lineage(word) for word in types)
        others = {
            d.owner for d in (*self.before.by_short_name[mention.name], *self.own[mention.name])
        }
        in_reach = found.name in self.before.names or not self.before.names
        if in_reach and not others - {found.owner, ""} and mention.name not in _STANDARD_MEMBERS:
            return True
        named = (w for w in self.file.vocabulary if w in self.before.by_short_name or w == owner)
        return any(owner in self._lineage(word) for word in named)

    def _types_of(self, name: str) -> set[str]:
        """The words of the type that a variable holds or a call gives. Empty if that is unclear."""
        types = {word for member in self.unit for word in member.types_of(name)}
        for found in () if types else self.before.by_short_name.get(name, ()):
            if found.kind != "enumerator":
                types.update(found.type.split() or [name])
        return set() if any(word == "auto" or word[0] == "$" for word in types) else types

    def _trace_lineage(self, word: str) -> frozenset[str]:
        """The names of the types that this one is, points to, or derives from."""
        seen, pending = set(), [word]
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                for found in (*self.own.get(name, ()), *self.before.by_short_name.get(name, ())):
                    followed = found.kind == "alias" and (not found.owner or name == word)
                    texts = [found.type] if followed else found.bases
                    pending += [w for text in texts for w in text.split() if w.isidentifier()]
        return frozenset(seen)


_STANDARD_MEMBERS = word_set(
    "at back begin c_str clear count data emplace_back empty end erase find first front get "
    "has_value insert length push_back reset resize second size str swap value"
)


def _breaks(change: Change, argument_count: int) -> bool:
    """Whether a call with this many arguments is one that the change harms."""
    before, after = change.subject, change.after
    if not before.accepts(argument_count):
        return False
    if change.change == "changed" and after and after.parameters == before.parameters:
        only_defaults = all("default" in part for part in change.detail.split("; "))
        return not only_defaults or argument_count < len(before.parameters or ())
    return True


def _only_moved(change: Change) -> bool:
    """To another header, which harms only the files that do not include that one."""
    after = change.after
    return change.change == "moved" and after is not None and after.name == change.subject.name


def _join(scope: str, name: str) -> str:
    return f"{scope}::{name}" if scope else name


def _last(name: str) -> str:
    return name.rpartition("::")[2]


def _enclosing(scope: str) -> Iterator[str]:
    parts = scope.split("::")
    return ("::".join(parts[:count]) for count in range(len(parts) + 1))
