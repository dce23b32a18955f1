"""Which architectures to build for."""

import re
from collections.abc import Sequence

from opforge.errors import Error
from opforge.platforms import Platform


def parse_archs(platform: Platform, texts: Sequence[str]) -> tuple[str, ...]:
    archs = []
    for text in texts:
        if (arch := platform.parse_arch(text)) is None:
            raise Error(f"{text!r} is not an architecture of {platform.name}")
        archs.append(arch)
    return tuple(sorted(set(archs)))


def within(platform: Platform, wanted: Sequence[str], limit: Sequence[str]) -> tuple[str, ...]:
    """For each wanted architecture, the best of the limit's that runs on it, if any does."""
    chosen = set()
    for arch in wanted:
        usable = [each for each in limit if platform.runs_on([each], arch)]
        chosen.update([arch] if arch in limit else sorted(usable, key=age)[-1:])
    return tuple(sorted(chosen))


def age(arch: str) -> list[int]:
    """Greater for a newer one."""
    return [*map(int, re.findall(r"\d+", arch))]
