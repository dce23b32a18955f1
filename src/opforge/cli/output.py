"""Printing. Whatever a user's file or a tool said is shown as text, never obeyed."""

import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def say(text: str, *, stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    stream.write(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text) + "\n")
    stream.flush()


def print_error(message: str) -> None:
    say(f"error: {message}", stderr=True)


def document(item: object, *keys: str) -> dict[str, Any]:
    """Some attributes, for JSON. Keys are listed because they are public, and others are not."""
    return {key: getattr(item, key) for key in keys}


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so that they survive a pipe or a paste."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
