"""Cuts code into statements, and takes off the macros that decorate them.

A grammar cannot read `class API Foo`, nor a macro call without a semicolon, and one such line can
derail it for the rest of a file. So it is given one plain statement at a time.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opforge.diagnose.abi.patterns import possessive
from opforge.diagnose.abi.source import LITERAL, closing, tokens, word_set

_BRACKET = possessive(rf"(?=[\"'(){{}}])(?:{LITERAL}|[(){{}}])")
_STOP = possessive(rf"(?=[\"'({{;])(?:{LITERAL}|[({{;])")
_GAP = possessive(r"[\s;}]*+")
_LABEL = re.compile(r"(public|protected|private)\s*:")
_MACRO_CALL = possessive(
    r"(?:[A-Z][A-Z0-9_]*+[ \t]++)?(?P<macro>[A-Z][A-Z0-9]*+_\w*+|[A-Z][A-Z0-9]{2,}+\b|_Pragma)"
    r"[ \t]*+(?P<arguments>\()?"
)
_AFTER_MACRO = possessive(r"[ \t]*+(?:;|\n|\Z|:(?!:)|=[^;]*+)|\s*+(?P<body>\{)")
_CHAINED = possessive(r"\s*+\.\w++\(")
_GOES_ON = possessive(r"\s*+[-+*/,{;(.)<>=|&?]")
_NAMESPACE = re.compile(r'(?:inline\s+)?namespace\b|extern\s*"C(?:\+\+)?"\s*\{')
_TYPE = re.compile(r"\b(?:class|struct|union|enum)\b")
_DECORATION = re.compile(
    r"__attribute__|__declspec|alignas|_Alignas|__launch_bounds__|__align__|_Pragma|PyObject_HEAD"
    r"|__(?:host|device|global|forceinline|noinline|aicore|inline|restrict|cdecl|stdcall)(?:__)?"
    r"|(?:[A-Z0-9]+_)+(?:API|ABI|EXPORT|INLINE|NOINLINE|NODISCARD|NOEXCEPT|CONSTEXPR\d*|UNUSED|RESTRICT|DEVICE)"
    r"|(?:[A-Z0-9]+_)*DEPRECATED\w*"
)
_CAPITALS = re.compile(r"_*[A-Z][A-Z0-9]*_\w*|[A-Z][A-Z0-9]{2,}|__\w+__")
TYPE_KEYWORDS = word_set(
    "void bool char short int long float double unsigned signed auto static inline virtual extern "
    "constexpr explicit friend typedef using class struct union enum template typename"
)
CLASS_KEYS = ("class", "struct", "union")
_AFTER_PARAMETERS = frozenset([")", "const", "noexcept", "override", "final"])


class Statement(NamedTuple):
    start: int
    end: int
    blocks: tuple[tuple[int, int], ...] = ()
    """Where the insides of its outermost braces lie."""
    label: str = ""
    macro: str = ""
    """Set if it is nothing but a call of this macro."""


class Code:
    def __init__(self, text: str) -> None:
        self.text = text
        self._partners: dict[int, int] = {}
        opened: dict[str, list[int]] = {"(": [], "{": []}
        for match in _BRACKET.finditer(text):
            if match[0] in opened:
                opened[match[0]].append(match.start())
            elif match[0] in ")}" and (stack := opened["(" if match[0] == ")" else "{"]):
                self._partners[stack.pop()] = match.start()
        self.unclosed = min((*opened["("], *opened["{"]), default=None)

    def statements(self, start: int, end: int, class_name: str = "") -> Iterator[Statement]:
        while (gap := _GAP.match(self.text, start, end)) and (start := gap.end()) < end:
            if label := _LABEL.match(self.text, start, end):
                statement = Statement(start, label.end(), label=label[1])
            else:
                statement = self._macro_call(start, end, class_name) or self._plain(start, end)
            yield statement
            start = statement.end

    def _after(self, bracket: int, limit: int) -> int:
        return min(self._partners.get(bracket, limit) + 1, limit)

    def _macro_call(self, start: int, end: int, class_name: str) -> Statement | None:
        call = _MACRO_CALL.match(self.text, start, end)
        if call is None or call["macro"] == class_name:
            return None
        # `STATUS OPEN(int);` is a function, but `OPS_API DEFINE(x);` is a call.
        if (first := self.text[start : call.start("macro")].strip()) and not (
            _DECORATION.fullmatch(first)
        ):
            return None
        stop = self._after(call.end() - 1, end) if call["arguments"] else call.end()
        while chained := _CHAINED.match(self.text, stop, end):
            stop = self._after(chained.end() - 1, end)
        rest = _AFTER_MACRO.match(self.text, stop, end)
        if rest is None or not (call["arguments"] or ("_" in call["macro"] and "=" not in rest[0])):
            return None
        stop = self._after(rest.end() - 1, end) if rest["body"] else rest.end()
        return Statement(call.start("macro"), stop, macro=call["macro"])

    def _plain(self, start: int, end: int) -> Statement:
        blocks: list[tuple[int, int]] = []
        position = start
        while stop := _STOP.search(self.text, position, end):
            position = stop.end()
            if stop[0] == ";":
                return Statement(start, position, tuple(blocks))
            if stop[0] in "({":
                position = self._after(stop.start(), end)
            if stop[0] == "{":
                blocks.append((stop.end(), position - 1))
                if _NAMESPACE.match(self.text, start) or not (
                    _GOES_ON.match(self.text, position, end)
                    or (len(blocks) == 1 and self._defines_type(start, stop.start()))
                ):
                    return Statement(start, position, tuple(blocks))
        return Statement(start, end, tuple(blocks))

    def _defines_type(self, start: int, brace: int) -> bool:
        """Whether declarators may follow the block, as in `typedef struct {...} Name;`."""
        head = self.text[start:brace]
        return bool(_TYPE.search(head)) and (
            "(" not in head or "(" not in undecorated(tokens(head))
        )


def undecorated(words: list[str]) -> list[str]:
    """Without attributes, and the macros that stand where only an attribute can."""
    kept: list[str] = []
    index = 0
    while index < len(words):
        word = words[index]
        if word == "[" and words[index + 1 : index + 2] == ["["]:
            index = closing(words, index) + 1
        elif (word[0] in "_aP" or word[:2].isupper()) and (end := _decoration(words, index, kept)):
            index = end
        else:
            kept.append(word)
            index += 1
    return kept


def without_macros(words: list[str]) -> list[str]:
    """A last resort for what does not parse: drops each word in capitals that is not an operand."""
    kept: list[str] = []
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        is_operand = kept[-1:] in (["="], ["<"], ["["], ["::"], ["("], [","])
        if is_operand or not ("_" in word and _CAPITALS.fullmatch(word)):
            kept.append(word)
        elif words[index : index + 1] == ["("]:
            index = closing(words, index) + 1
    return kept


def split_constraint(words: list[str]) -> tuple[list[str], list[str]]:
    """The words without their `requires` clause, and the clause."""
    if "requires" not in words:
        return words, []
    start = index = words.index("requires")
    while index < len(words) and words[index] in ("requires", "&", "|", "!", "::"):
        index += 1
        if words[index : index + 1] == ["("]:
            index = closing(words, index) + 1
        elif index < len(words) and words[index].isidentifier() and words[index] != "requires":
            index += 1
            if words[index : index + 1] == ["<"]:
                index = closing(words, index) + 1
    return words[:start] + words[index:], words[start:index]


def _decoration(words: list[str], index: int, before: list[str]) -> int | None:
    """Where the decoration that starts here ends, if one does."""
    word, previous = words[index], before[-1] if before else ""
    known = _DECORATION.fullmatch(word)
    if not (known or _CAPITALS.fullmatch(word)) or previous in ("::", "="):
        return None
    end = index + 1
    if words[end : end + 1] == ["("]:
        end = closing(words, end) + 1
    following, then = [*words[end : end + 2], "", ""][:2]
    if previous in _AFTER_PARAMETERS and ")" in before[-3:] and following in ("", ";", "{", "="):
        return end
    if len(before) == 2 and before[0] in CLASS_KEYS and following in ("{", ":") and "_" in word:
        return end  # class Name LIBRARY_FINAL : Base
    if word.isupper() and following in ("", "=", ",", ";", ")", "{", ":", ">", "["):
        return None
    if known or following in TYPE_KEYWORDS:
        return end
    if not following.isidentifier() or following == "final":
        return None
    if previous in CLASS_KEYS and len(before) <= 2:
        return end if then in ("", "{", ":", "<", "final") and "FINAL" not in following else None
    if following == "const":
        return (
            end if then.isidentifier() and words[end + 2 : end + 3] not in ([","], [")"]) else None
        )
    # Before a type and a name it cannot be the type, nor after a type and before a name.
    after_type = previous in ("*", "&") or previous in ("void", "bool", "int")
    return end if then.isidentifier() or then in ("::", "<", "*", "&") or after_type else None
