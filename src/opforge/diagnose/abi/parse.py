"""Lists what a header declares, scope by scope, and what in it could not be read."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from opforge.diagnose.abi.declarators import Reading, plain_type, spell_name
from opforge.diagnose.abi.model import CALLABLES, Declaration, Header, Unparsed
from opforge.diagnose.abi.patterns import possessive
from opforge.diagnose.abi.source import (
    Directive,
    closing,
    compact,
    decode,
    joined,
    preprocess,
    pretty,
    split_commas,
    tokens,
)
from opforge.diagnose.abi.statements import (
    CLASS_KEYS,
    TYPE_KEYWORDS,
    Code,
    Statement,
    split_constraint,
    undecorated,
    without_macros,
)
from opforge.diagnose.abi.traits import C_LINKAGE, Packing, within, written_traits

_DEFINE = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_INTEGER = re.compile(r"(-?) ?(0[xX][\da-fA-F]+|0|[1-9]\d{0,30})[uUlL]*")
_DEFINITION = possessive(r"(?<=\))\s*+:(?!:).*|(?<=[\s)])\{\}[\s;]*+$", re.DOTALL)
_PADDING = re.compile(r"\s*((?:(?:unsigned|signed|char|short|int|long|\w+_t)\b\s*)+):([^:;]+);")
_LINKAGE = re.compile(r'extern\s*("C(?:\+\+)?")')
_IGNORED = ("static_assert", "friend", "namespace", "asm")
_ACCESS = frozenset(["private", "protected"])


@dataclass(frozen=True)
class _Scope:
    name: str = ""
    is_class: bool = False
    access: str = "public"
    template_names: tuple[str, ...] = ()
    traits: frozenset[str] = frozenset()
    """Those that it gives to what is declared in it."""

    def qualify(self, name: str) -> str:
        return f"{self.name}::{name}" if self.name and name else self.name or name


@dataclass
class _Parser:
    file: str
    code: Code
    packing: Packing
    declarations: list[Declaration] = field(default_factory=list)
    unparsed: list[Unparsed] = field(default_factory=list)
    _position: int = 0
    _line: int = 1

    def read(self, start: int, end: int, scope: _Scope) -> None:
        hidden = scope.access == "hidden"
        for statement in self.code.statements(start, end, scope.name.rpartition("::")[2]):
            self._advance(statement.start)
            if statement.label:
                scope = scope if hidden else replace(scope, access=statement.label)
            elif statement.macro:
                self._macro_call(statement, scope)
            elif not self._statement(statement, scope):
                text = self.code.text[statement.start : statement.end]
                self.unparsed.append(Unparsed(self.file, self._line, pretty(text)))

    def _advance(self, position: int) -> None:
        self._line += self.code.text.count("\n", self._position, position)
        self._position = position

    def _add(self, found: Declaration, scope: _Scope, display: str = "") -> None:
        access = "private" if scope.access == "hidden" else scope.access
        kind = found.kind
        if scope.is_class:
            kind = "method" if kind == "function" else "field" if kind == "variable" else kind
        traits = found.traits | scope.traits
        if kind == "alias":
            traits = found.traits
        elif kind != "function" and not (kind == "variable" and scope.name):
            traits -= {C_LINKAGE}  # It has no symbol, or one that is never mangled.
        self.declarations.append(
            found._replace(
                kind=kind,
                name=scope.qualify(found.name),
                display=display,
                flags=found.flags if access == "public" else found.flags | {access},
                owner=scope.name if scope.is_class else "",
                file=self.file,
                line=self._line,
                traits=traits,
            )
        )

    def _macro_call(self, statement: Statement, scope: _Scope) -> None:
        """`DEFINE(Type, name, value)` most likely declares the last of its leading plain words."""
        text = self.code.text[statement.start : statement.end]
        words, name = tokens(text), ""
        if len(words) < 4 or (scope.is_class and scope.name.rpartition("::")[2] in words):
            return
        for argument in split_commas(words[2 : closing(words, 1)]):
            if len(argument) == 1 and argument[0].isidentifier():
                name = argument[0]
            elif name:
                break
        if name and name not in TYPE_KEYWORDS and not name.endswith("_t") and not name.isupper():
            found = Declaration("generated", name, qualifiers=statement.macro, body=" ".join(words))
            self._add(found, scope, pretty(text.partition("{")[0]))

    def _statement(self, statement: Statement, scope: _Scope) -> bool:
        text, blocks = self.code.text, statement.blocks
        edges = [statement.start, *(edge for block in blocks for edge in block), statement.end]
        outline = "".join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        words, template, names = _prepare(outline, scope.template_names)
        head = words[: words.index("{")] if blocks and "{" in words else None
        if head is not None and (
            "namespace" in head[:2] or (head[:1] == ["extern"] and len(head) == 2)
        ):
            name = "".join(head[1:]) if head[0] == "namespace" else ""
            name = re.sub(r"::inline\w+", "", name) if "inline" in head else name
            self.read(*blocks[0], _Scope(scope.qualify(name), traits=within(head, scope.traits)))
            return True
        if linkage := _LINKAGE.match(outline):
            scope = replace(scope, traits=within(["extern", linkage[1]], scope.traits))
        if scope.is_class and (padding := _PADDING.fullmatch(outline)):
            width = frozenset([f"{padding[2].strip()} bits wide"])
            found = Declaration("variable", "(padding)", type=padding[1].strip(), traits=width)
            self._add(found, replace(scope, access="private"))
            return True
        traits = written_traits(outline)
        if head is not None and (at := _type_keyword(head)) is not None:
            inner = replace(scope, template_names=names)
            tail = words[len(head) + 2 :]
            self._type(head[at:], tail, statement, inner, template, "typedef" in head, traits)
            return True
        if (read := _read(outline, scope.template_names)) is None:
            return False
        declarations, renamed = read
        inside = [word for start, end in blocks for word in tokens(text[start:end])]
        for found in declarations:
            if inside:
                found = found._replace(body=f"{found.body} {joined(inside, renamed)}")
            self._add(found._replace(traits=found.traits | traits), scope, found.display)
        return True

    def _type(
        self,
        head: list[str],
        tail: list[str],
        statement: Statement,
        scope: _Scope,
        template: tuple[str, ...],
        is_typedef: bool,
        traits: frozenset[str],
    ) -> None:
        renamed = _placeholders(scope.template_names)
        is_enum = head[0] == "enum"
        scoped = is_enum and len(head) > 1 and head[1] in CLASS_KEYS
        colon = head.index(":") if ":" in head else len(head)
        spelt = [word for word in head[1 + scoped : colon] if word != "final"]
        angle = spelt.index("<") if "<" in spelt else len(spelt)
        declared = [w for part in split_commas(tail[:-1]) for w in part if w.isidentifier()]
        name = "".join(spelt[:angle]) or (declared.pop(0) if is_typedef and declared else "")
        if not is_enum:
            traits |= self.packing.at(self._line) | {*_base_traits(head[colon + 1 :], renamed)}
            traits |= {"a union" if name else "in a union"} if head[0] == "union" else set()
        found = Declaration(
            "enum" if is_enum else "class",
            name,
            qualifiers=joined(spelt[angle:], renamed),
            template=template,
            flags=frozenset({"scoped"} if scoped else {"final"}.intersection(head)),
            type=" ".join(head[colon + 1 :]) if is_enum else "",
            bases=() if is_enum else tuple(_bases(head[colon + 1 :], renamed)),
            traits=traits,
        )
        index = len(self.declarations)
        if name:
            self._add(found, scope, compact(" ".join(head)))
        for variable in declared:
            self._add(
                Declaration("alias" if is_typedef else "variable", variable, type=name), scope
            )
        hidden = scope.access in ("private", "hidden")
        access = "hidden" if hidden else "private" if head[0] == "class" else "public"
        inner = _Scope(
            scope.qualify(name), bool(name) or scope.is_class, access, scope.template_names
        )
        if not (name or is_enum):  # Its members count as those of the class around it.
            inner = replace(inner, traits=traits | scope.traits)
        start, end = statement.blocks[0]
        first = len(self.declarations)
        if is_enum:
            self._enumerators(start, end, inner, found.flags)
            return
        self.read(start, end, inner)
        if name:
            members = [d for d in self.declarations[first:] if d.owner == inner.name]
            if found.qualifiers:  # The members of each specialisation are overloads of each other.
                self.declarations[first:] = [
                    d._replace(qualifiers=f"{found.qualifiers} {d.qualifiers}")
                    for d in self.declarations[first:]
                ]
            whole = self.declarations[index]
            traits = whole.traits | _copying_traits(name, members)
            self.declarations[index] = whole._replace(body=_layout(members), traits=traits)

    def _enumerators(self, start: int, end: int, scope: _Scope, flags: frozenset[str]) -> None:
        base, step = "", -1
        for item in split_commas(tokens(self.code.text[start:end]), angles=False):
            if not item or not item[0].isidentifier() or item[1:2] == ["("]:
                continue
            value = " ".join(item[item.index("=") + 1 :]) if "=" in item else ""
            if number := _INTEGER.fullmatch(value):
                base, step = "", int(number[1] + number[2], 0)
            else:
                base, step = (value, 0) if value else (base, step + 1)
            body = f"{base} + {step}" if base and step else base or str(step)
            own = flags | {"explicit"} if value else flags
            found = Declaration("enumerator", item[0], body=body, flags=own)
            self._advance(self.code.text.find(item[0], max(start, self._position), end))
            self._add(found, scope, f"{item[0]} = {body}")


def parse(file: str, data: bytes) -> Header:
    try:
        source = preprocess(decode(data))
        parser = _Parser(file, Code(source.code), Packing(source))
        parser.read(0, len(source.code), _Scope())
    except RecursionError:
        return Header((), (Unparsed(file, 1, "the whole file: it nests too deeply", True),))
    if (unclosed := parser.code.unclosed) is not None:
        line = source.code.count("\n", 0, unclosed) + 1
        parser.unparsed.append(Unparsed(file, line, "a bracket that is never closed", True))
    declarations = (*_macros(file, source.directives), *_merged(parser.declarations))
    return Header(declarations, tuple(parser.unparsed))


def substance(data: bytes) -> bytes:
    """A digest that is the same for headers that differ only in comments, indentation, includes
    and include guards. It costs a tenth of parsing."""
    try:
        source = preprocess(decode(data))
    except RecursionError:
        return hashlib.sha256(data).digest()
    macros = [(m.name, m.parameters, m.body) for m in _macros("", source.directives)]
    packing, numbered = Packing(source), enumerate(map(str.strip, source.code.split("\n")), 1)
    lines: Iterable[object] = filter(None, (text for _, text in numbered))
    if packing.is_used:
        lines = ((text, *packing.at(number)) for number, text in numbered if text)
    return hashlib.sha256(ascii((macros, *lines)).encode()).digest()


def _placeholders(names: tuple[str, ...]) -> dict[str, str]:
    return {name: f"$t{index}" for index, name in enumerate(names) if name}


@functools.lru_cache(maxsize=1 << 14)
def _prepare(
    outline: str, names: tuple[str, ...]
) -> tuple[list[str], tuple[str, ...], tuple[str, ...]]:
    """A statement's plain words, its template parameters, and the names of all in scope."""
    words, parameters = tokens(outline), []
    for _ in range(8):  # A member template of a class template has two headers.
        at = words.index("template") if "template" in words[:3] else len(words)
        if words[at + 1 : at + 2] != ["<"]:
            break
        end = closing(words, at + 1)
        for parameter in split_commas(words[at + 2 : end]):
            cut = parameter.index("=") if "=" in parameter else len(parameter)
            named = cut > 1 and parameter[cut - 1].isidentifier() and parameter[cut - 2] != "::"
            names = (*names, parameter[cut - 1] if named else "")
            parameters.append([*parameter[: cut - named], *parameter[cut:]])
        words = words[end + 1 :]
    renamed = _placeholders(names)
    words, constraint = split_constraint(words)
    parameters += [constraint] if constraint else []
    template = tuple(plain_type(["type", *parameter], renamed) for parameter in parameters)
    if words[:1] == ["extern"] and words[1:2] in (['"C"'], ['"C++"']) and words[2:3] != ["{"]:
        words = words[2:]
    return undecorated(words), template, names


# The two sides of a diff share most of their statements, so each is read once.
@functools.lru_cache(maxsize=1 << 14)
def _read(outline: str, outer: tuple[str, ...]) -> tuple[list[Declaration], dict[str, str]] | None:
    words, template, names = _prepare(outline, outer)
    renamed = _placeholders(names)
    display = pretty(_DEFINITION.sub("", outline)).rstrip("; ")
    instantiates = words[:1] == ["template"] or words[:2] == ["extern", "template"]
    announces = (
        len(words) > 1
        and words[0] in (*CLASS_KEYS, "enum")
        and "(" not in words
        and (words[0] == "enum" or len(words) == 3 or words[2:3] in (["<"], ["::"]))
    )
    if len(words) < 2 or words[0] in _IGNORED or "friend" in words[:3] or instantiates or announces:
        return [], {}
    if words[0] == "using" and not (
        words[-1] == ";" and words[1][0] not in ";=" and words[-2] != "::"
    ):
        return None
    if words[:2] == ["using", "namespace"]:
        found = [Declaration("directive", "", type="".join(words[2:-1]).removeprefix("::"))]
    elif words[0] in ("using", "concept"):
        defined = words[2:3] == ["="]
        target = plain_type(words[3 if defined else 1 : -1], renamed)
        name = words[1] if defined else spell_name(words[1:-1]).rpartition("::")[2]
        found = [Declaration("alias", name, type=target, qualifiers="" if defined else "using")]
    else:
        reading = Reading(words, renamed)
        if not reading.declarations and (plainer := without_macros(words)) != words:
            reading = Reading(plainer, renamed)
        found, renamed = reading.declarations, reading.renamed
    found = [d._replace(template=template, display=display) for d in found]
    return (found, renamed) if found else None


def _type_keyword(head: list[str]) -> int | None:
    """Where `struct` or the like is, if these words before a brace start a type's definition."""
    at = next((i for i, word in enumerate(head[:3]) if word in (*CLASS_KEYS, "enum")), None)
    if at is None:
        return None
    rest = head[at + 1 :]
    end = min((rest.index(word) for word in (":", "<") if word in rest), default=len(rest))
    return None if {"(", "=", "["}.intersection(rest[:end]) else at


def _bases(words: list[str], renamed: dict[str, str]) -> Iterator[str]:
    for base in split_commas(words):
        if not _ACCESS.intersection(base[:2]):
            yield joined([word for word in base if word not in ("public", "virtual")], renamed)


def _base_traits(words: list[str], renamed: dict[str, str]) -> Iterator[str]:
    """Bases that `_bases` leaves out, or whose place in the object it does not tell."""
    for base in split_commas(words):
        name = compact(
            joined([w for w in base if w not in (*_ACCESS, "public", "virtual")], renamed)
        )
        if "virtual" in base:
            yield f"derived virtually from {name}"
        elif _ACCESS.intersection(base):
            yield f"built on the non-public base {name}"


def _copying_traits(name: str, members: list[Declaration]) -> set[str]:
    """A class with its own destructor or copy constructor is no longer passed in registers."""
    copies = re.compile(rf"(?:const )?{re.escape(name)} &(?: &)?")
    special = (
        d.short_name == f"~{name}" or (d.short_name == name and copies.fullmatch(d.parameters[0]))
        for d in members
        if d.parameters is not None and "defaulted" not in d.flags
        if len(d.parameters) == (d.short_name == name)
    )
    polymorphic = any("virtual" in d.flags for d in members)
    return {"non-trivial to copy or destroy"} if not polymorphic and any(special) else set()


def _layout(members: list[Declaration]) -> str:
    """What a compiled user of the class relies on, in four lines: its fields' types, their names,
    its virtual methods' names, and their signatures."""
    fields = [d for d in members if d.kind == "field" and "static" not in d.flags]
    slots = [d for d in members if "virtual" in d.flags and "override" not in d.flags]
    lines = (
        (" ".join([d.type, *sorted(d.traits)]) for d in fields),
        (d.short_name for d in fields),
        (d.short_name for d in slots),
        (" ".join([d.short_name, *(d.parameters or ()), d.qualifiers]) for d in slots),
    )
    return "\n".join(" ; ".join(line) for line in lines)


def _merged(declarations: list[Declaration]) -> list[Declaration]:
    """One entry for a function's declarations and its definition, wherever that is."""
    merged: dict[object, Declaration] = {}
    names = {d.name for d in declarations if d.kind != "generated"}
    classes = {d.name for d in declarations if d.kind == "class"}
    for found in declarations:
        if found.kind == "generated" and found.name in names:
            continue
        key = (found.name, found.parameters, found.qualifiers, found.type)
        identity = (*key, found.template)
        if (first := merged.get(identity)) is None:
            is_static_member = found.kind == "variable" and found.scope.partition("<")[0] in classes
            if "outside" not in found.flags and not is_static_member:
                merged[identity] = found
        elif found.kind in CALLABLES and found.body:
            body = f"{first.body} {found.body}".strip()
            merged[identity] = first._replace(body=body)
    return list(merged.values())


def _macros(file: str, directives: tuple[Directive, ...]) -> Iterator[Declaration]:
    """Without include guards and what the file undefines again. Alternatives count as one."""
    macros: dict[str, Declaration] = {}
    previous = Directive("", "", 0)
    for directive in directives:
        match = _DEFINE.match(directive.text) if directive.name in ("define", "undef") else None
        if match and directive.name == "undef":
            macros.pop(match[1], None)
        elif match and not _is_guard(match, previous, directives):
            name, listed, text = match.groups()
            names = None if listed is None else ["".join(p) for p in split_commas(tokens(listed))]
            renamed = {word.removesuffix("..."): f"$p{i}" for i, word in enumerate(names or ())}
            body = joined(tokens(text), renamed)
            if first := macros.get(name):
                macros[name] = first._replace(body=f"{first.body} #else {body}")
            else:
                shape = tuple("..." if word.endswith("...") else "_" for word in names or ())
                shown = f" {pretty(text)}" if names is None else f"({', '.join(names)})"
                macros[name] = Declaration(
                    "macro",
                    name,
                    f"#define {name}{shown}".rstrip(),
                    parameters=None if names is None else shape,
                    body=body,
                    file=file,
                    line=directive.line,
                )
        previous = directive
    yield from macros.values()


def _is_guard(
    define: re.Match[str], previous: Directive, directives: tuple[Directive, ...]
) -> bool:
    condition = tokens(previous.text.replace(")", ""))
    tested = previous.name in ("if", "ifndef") and condition[-1:] == [define[1]]
    named_so = define[1].rstrip("_").endswith(("_H", "_HPP", "_CUH", "_INCLUDED"))
    return tested and (named_so or (previous in directives[:2] and not define[3].strip()))
