"""Turns C++ symbols back into declarations, with the C++ runtime's own demangler."""

import ctypes
import functools
import math
import re
from collections import Counter
from collections.abc import Callable

MAX_SYMBOL_LENGTH = 1024
"""The demangler recurses, so a longer symbol is left as it is. c++filt stops here too."""
MAX_EXPANSION = 1 << 24
"""Back-references can double the text at every step, so a short symbol may stand for gigabytes."""

_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]*_")
_MANGLED = re.compile(r"_?(_Z[\w.$]+)(@.*)?", re.ASCII)
_C_LIBRARY = ctypes.CDLL(None)


def demangle(symbol: str) -> str:
    """`_ZN3c104warnEv` gives `c10::warn()`. Anything that cannot be demangled comes back as is."""
    match = _MANGLED.fullmatch(symbol) if len(symbol) <= MAX_SYMBOL_LENGTH else None
    if match is None or _worst_length(symbol) > MAX_EXPANSION or not (demangler := _demangler()):
        return symbol
    if not (address := demangler(match[1].encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    _C_LIBRARY.free(ctypes.c_void_p(address))
    return text + (match[2] or "")


def _worst_length(symbol: str) -> int:
    uses = Counter(_BACK_REFERENCE.findall(symbol)).values()
    return len(symbol) * math.prod(count + 1 for count in uses)


@functools.cache
def _demangler() -> Callable[..., int | None] | None:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    function.restype = ctypes.c_void_p
    return function
