"""Reads the examples out of the manual."""

import re

from support import REPOSITORY


def fences(page):
    """Each fenced block of a page, such as "docs/abi.md", as (words after the backticks, text)."""
    text = (REPOSITORY / page).read_text()
    found = re.findall(r"^```(.*)\n((?:.*\n)*?)```$", text, re.MULTILINE)
    return [(info.split(), body) for info, body in found]


def blocks(page, language):
    found = [body for info, body in fences(page) if info[:1] == [language]]
    assert found, f"{page} has no {language} example"
    return found
