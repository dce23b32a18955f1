"""Which platforms and architectures a wheel is asked to hold."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opforge import platforms
from opforge.errors import check_known

ConfigSettings = Mapping[str, str | Sequence[str]] | None
"""What follows each -C on the command line. A repeated key gives a list."""

_VARIABLES = {"platforms": "OPFORGE_WHEEL_PLATFORMS", "archs": "OPFORGE_WHEEL_ARCHS"}


@dataclass(frozen=True)
class Targets:
    platforms: tuple[str, ...] = ()
    """Each must build. If none is named, all that have a toolchain are built."""
    archs: tuple[str, ...] = ()


def read_targets(config_settings: ConfigSettings = None) -> Targets:
    """From the command line's settings, else from the environment."""
    given = {key.strip().lower(): value for key, value in (config_settings or {}).items()}
    check_known(given, _VARIABLES, "{} is not a setting of the build")

    def words(key: str) -> list[str]:
        value = given.get(key, os.environ.get(_VARIABLES[key], ""))
        text = value if isinstance(value, str) else " ".join(value)
        return text.replace(",", " ").replace(";", " ").split()

    names = [platforms.get(name).name for name in words("platforms")]
    return Targets(tuple(names), tuple(words("archs")))
