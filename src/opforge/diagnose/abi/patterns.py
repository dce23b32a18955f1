"""Compiles patterns with possessive quantifiers, which `re` has only from Python 3.11."""

import re
import sys
from typing import cast


def possessive(pattern: str, flags: int = 0) -> re.Pattern[str]:
    if sys.version_info >= (3, 11):
        return re.compile(pattern, flags)
    import regex

    return cast("re.Pattern[str]", regex.compile(pattern, flags))
