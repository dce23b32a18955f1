"""Reads one function, variable or alias, with tree-sitter's C++ grammar."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from opforge.diagnose.abi.model import Declaration
from opforge.diagnose.abi.source import compact, joined, split_commas, tokens, word_set

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

MAX_TOKENS = 20_000
"""Of one declaration without its body. Recovering from errors in more can take minutes."""

_STATEMENTS = ("declaration", "field_declaration", "function_definition", "type_definition")
_NAMES = word_set(
    "identifier field_identifier type_identifier qualified_identifier operator_name operator_cast "
    "destructor_name template_function template_method primitive_type"
)
_SPECIFIERS = word_set(
    "static virtual explicit inline constexpr consteval constinit extern mutable thread_local "
    "__thread _Thread_local typedef typename struct class enum union register"
)
_FLAGS = frozenset(["static", "virtual", "explicit", "override", "final"])
_ENDINGS = {"= 0 ;": "pure", "= delete ;": "deleted", "= default ;": "defaulted"}
_SYNONYMS = {
    "unsigned int": "unsigned",
    "long int": "long",
    "short int": "short",
    "signed int": "int",
}
_SPLIT_OPERATOR = re.compile(
    r" (?:(?<=[-+/%^|<=!] )(?==)|(?<=([<>|&+-]) )(?=\1)|(?<=< = )(?=>)|(?<=[*&>] )(?== \()"
    r"|(?<=\( )(?=\))|(?<=\[ )(?=\]))"
)
"""Tokens are single characters, so `a<<=b` arrives as `a < < = b`."""


class Reading:
    """A statement's declarations, named as it names them, and the names of their parameters."""

    def __init__(self, words: list[str], renamed: Mapping[str, str]) -> None:
        self.declarations: list[Declaration] = []
        self.renamed = dict(renamed)
        self._flags: set[str] = set()
        if (ending := _ENDINGS.get(" ".join(words[-3:]))) is not None and ")" in words:
            self._flags.add(ending)
            words = [*words[:-3], ";"]
        value: list[str] = []
        at = words.index("=") if "=" in words else 0
        if at and not {"(", "operator"}.intersection(words[:at]) and _is_one(words[at:]):
            # An initial value can be anything, such as a macro call that holds a whole program.
            words, value = [*words[:at], ";"], words[at + 1 : -1]
        self._value = joined(value, renamed)
        if len(words) > MAX_TOKENS:
            return
        # The grammar takes no bare braces as a default argument, so they are given a type.
        code = _SPLIT_OPERATOR.sub("", " ".join(words)).replace("= {", "= $ {")
        # Constructors parse only inside a class, and some declarations only outside one.
        for before, after in (("struct _ {", "};"), ("", "")):
            self._code = (before + code + after).encode(errors="replace")
            root = _parser().parse(self._code).root_node
            if not root.has_error and root.named_children:
                parent = root.named_children[0].child_by_field_name("body") if before else root
                if parent and parent.named_child_count == 1:
                    self.declarations = list(self._read(parent.named_children[0]))
                    return

    def _read(self, statement: "Node") -> Iterator[Declaration]:
        declarators = statement.children_by_field_name("declarator")
        if statement.type not in _STATEMENTS or not declarators:
            return
        prefix = self._words(statement.start_byte, declarators[0].start_byte)
        self._flags.update(_FLAGS.intersection(prefix))
        for declarator in declarators:
            name, function = _descend(declarator)
            if name is None:
                continue
            if function is not None and statement.type != "type_definition":
                yield self._function(statement, prefix, declarator, name, function)
                continue
            value = declarator.child_by_field_name("value")
            if value is not None:
                declarator = declarator.child_by_field_name("declarator") or declarator
            elif after := declarator.next_sibling:  # A field's value lies beside its declarator.
                value = after.next_sibling if after.type == "=" else after
                value = value if value and value.is_named else None
            traits = []
            if value is not None and value.type == "bitfield_clause":
                traits, value = [f"{''.join(self._all(value)[1:])} bits wide"], None
            yield Declaration(
                "alias" if statement.type == "type_definition" else "variable",
                compact(" ".join(self._all(name))),
                type=self._type([*prefix, *self._nameless(declarator)]),
                flags=frozenset(self._flags & {"static"}),
                body=joined(self._all(value), self.renamed) if value else self._value,
                traits=frozenset(traits),
            )

    def _function(
        self, statement: "Node", prefix: list[str], declarator: "Node", name: "Node", call: "Node"
    ) -> Declaration:
        listed = call.child_by_field_name("parameters")
        assert listed is not None
        types, defaults, names = [], [], {}
        for parameter in listed.children:
            if parameter.type in ("(", ",", ")"):
                continue
            default = parameter.child_by_field_name("default_value")
            words = self._nameless(parameter, default.start_byte if default else None)
            types.append(_by_value(self._type(words[:-1] if default else words)))
            if default:
                defaults.append(joined(self._all(default), {**self.renamed, "NULL": "nullptr"}))
            if own := _descend(parameter.child_by_field_name("declarator"))[0]:
                names["".join(self._all(own))] = f"$p{len(types)}"
        self.renamed.update(names)

        suffix = self._words(listed.end_byte, call.end_byte)
        returned = [
            *prefix,
            *self._words(declarator.start_byte, min(call.start_byte, name.start_byte)),
            *self._words(call.end_byte, declarator.end_byte),
        ]
        if "->" in suffix:
            arrow = suffix.index("->")
            returned = [word for word in suffix[arrow + 1 :] if word not in _FLAGS]
            suffix = [*suffix[:arrow], *_FLAGS.intersection(suffix)]
        flags = self._flags | _FLAGS.intersection(suffix)
        if flags & {"override", "final", "pure"}:
            flags.add("virtual")
        if "noexcept" in suffix:
            flags.add("noexcept")
            suffix = suffix[: suffix.index("noexcept")]

        if name.type == "qualified_identifier":
            flags.add("outside")
        spelt = self._words(name.start_byte, min(name.end_byte, listed.start_byte))
        arguments = spelt.index("<") if name.type.startswith("template_") else len(spelt)
        qualifiers = [word for word in suffix if word in ("const", "volatile", "&")]
        body = joined(self._words(declarator.end_byte, statement.end_byte), self.renamed)
        return Declaration(
            "function",
            spell_name(spelt[:arguments]),
            parameters=() if types == ["void"] else tuple(types),
            defaults=tuple(defaults),
            type=self._type(returned),
            qualifiers=joined([*spelt[arguments:], *qualifiers], self.renamed),
            flags=frozenset(flags),
            body=body.strip(";"),
        )

    def _words(self, start: int, end: int) -> list[str]:
        return tokens(self._code[start:end].decode().replace("$ {", "{")) if start < end else []

    def _all(self, node: "Node") -> list[str]:
        return self._words(node.start_byte, node.end_byte)

    def _nameless(self, node: "Node", end: int | None = None) -> list[str]:
        """A parameter or declarator without the name that it declares, nor any name within it."""
        is_parameter = node.type.endswith("parameter_declaration")
        inner = node.child_by_field_name("declarator") if is_parameter else node
        words, position = [], node.start_byte
        for name in sorted(_declared_names(inner), key=lambda name: name.start_byte):
            words += self._words(position, name.start_byte)
            position = name.end_byte
        return words + self._words(position, end or node.end_byte)

    def _type(self, words: list[str]) -> str:
        return plain_type(words, self.renamed)


def _is_one(words: list[str]) -> bool:
    """Whether no second declarator follows, as in `int a = 1, b;`."""
    return "," not in words or words[1] == "R" or len(list(split_commas(words))) == 1


def spell_name(words: list[str]) -> str:
    """`operator` is always followed by one space, which is how its scope is told from its type."""
    at = words.index("operator") + 1 if "operator" in words else len(words)
    return f"{compact(' '.join(words[:at]))} {compact(' '.join(words[at:]))}".rstrip()


def plain_type(words: list[str], renamed: Mapping[str, str]) -> str:
    """One spelling for `typename T const &` and `const T&`."""
    words = [word for word in words if word not in _SPECIFIERS]
    if "const" in words[1:]:
        at = words.index("const", 1)
        head = words[:at]
        if head.count("<") == head.count(">") and not {"*", "&", "("}.intersection(head):
            words = ["const", *head, *words[at + 1 :]]
    text = joined(words, renamed)
    if "(" in words:  # std::function<void(Tensor &name)>
        text = re.sub(r"(?<=[&*]) (?!const)[A-Za-z_]\w*(?= [,)])", "", text)
    if " int" in text:
        for long, short in _SYNONYMS.items():
            text = f" {text} ".replace(f" {long} ", f" {short} ").strip()
    return text


def _by_value(parameter: str) -> str:
    """A parameter's own const is no part of the function's type."""
    parameter = parameter.removesuffix(" const")
    return parameter if parameter[-1:] in "*&])." else parameter.removeprefix("const ")


def _inner(declarator: "Node") -> "Node | None":
    if inner := declarator.child_by_field_name("declarator"):
        return inner
    wraps = declarator.type.endswith(("reference_declarator", "parenthesized_declarator"))
    if wraps or "variadic" in declarator.type:
        return next(iter(declarator.named_children), None)
    return None


def _descend(declarator: "Node | None") -> tuple["Node | None", "Node | None"]:
    """The name that is declared, and its function declarator if it names a function."""
    function = None
    while declarator is not None and declarator.type not in _NAMES:
        if declarator.type != "parenthesized_declarator":
            function = declarator if declarator.type == "function_declarator" else None
        declarator = _inner(declarator)
    if declarator is not None and declarator.type == "operator_cast":
        function = _inner(declarator)
        while function is not None and function.type != "abstract_function_declarator":
            function = _inner(function)
    return declarator, function


def _declared_names(declarator: "Node | None") -> Iterator["Node"]:
    while declarator is not None and declarator.type not in _NAMES:
        if listed := declarator.child_by_field_name("parameters"):
            for parameter in listed.named_children:
                yield from _declared_names(parameter.child_by_field_name("declarator"))
        declarator = _inner(declarator)
    if declarator is not None:
        yield declarator


@functools.cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_cpp

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language()))
