"""Turns C++ symbols back into declarations, with the C++ runtime's own demangler."""

import ctypes
import functools
import re
from collections.abc import Callable

MAX_SYMBOL_LENGTH = 1024
"""The demangler recurses, so a longer symbol is left as it is. c++filt stops here too."""

_MANGLED = re.compile(r"_?(_Z[\w.$]+)(@.*)?", re.ASCII)


def demangle(symbol: str) -> str:
    """`_ZN3c104warnEv` gives `c10::warn()`. Anything that cannot be demangled comes back as is."""
    match = _MANGLED.fullmatch(symbol) if len(symbol) <= MAX_SYMBOL_LENGTH else None
    if match is None or (demangler := _demangler()) is None:
        return symbol
    text = demangler(match[1])
    return symbol if text is None else text + (match[2] or "")


@functools.cache
def _demangler() -> Callable[[str], str | None] | None:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    function.restype = ctypes.c_void_p
    free = ctypes.CDLL(None).free
    free.argtypes = [ctypes.c_void_p]

    def call(symbol: str) -> str | None:
        if not (address := function(symbol.encode(), None, None, None)):
            return None
        try:
            return ctypes.string_at(address).decode(errors="replace")
        finally:
            free(address)

    return call
