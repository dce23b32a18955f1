"""What a Python implementation's file says of itself, read without running it.

Running it may need a vendor's package, which other machines do not have.
"""

import ast
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple


class Declarations(NamedTuple):
    platforms: object
    """The value of PLATFORMS, or None if it is not written out as a literal."""
    packages: tuple[str, ...]
    """What it imports unconditionally."""


def read_declarations(path: Path) -> Declarations:
    platforms, packages = None, []
    try:
        for statement in ast.parse(path.read_bytes()).body:
            match statement:
                case ast.Import(names):
                    packages += [alias.name for alias in names]
                case ast.ImportFrom(str(module), _, 0):
                    packages.append(module)
                case ast.Assign([ast.Name("PLATFORMS")], value):
                    platforms = ast.literal_eval(value)
    except (OSError, SyntaxError, ValueError):
        pass  # Running the file gives the value, or a better error.
    return Declarations(platforms, tuple(name.partition(".")[0] for name in packages))


def missing_package(*packages: str) -> str | None:
    for package in packages:
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    return None
