"""Holds today's opforge to the promises of the released commit.

written/   a project, a plugin and programs, as users wrote them for the release
recorded/  what record.py got from the release: its surface, its headers and a wheel's manifest

Neither folder may be edited to make a test pass.
"""

import json
from pathlib import Path

WRITTEN = Path(__file__).parent / "written"
RECORDED = Path(__file__).parent / "recorded"


def released():
    """The record of the release's surface, in sections."""
    return json.loads((RECORDED / "surface.json").read_text())
