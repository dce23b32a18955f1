"""The list of what a wheel holds ready built. docs/wheels.md describes the format.

The fields' names are its keys, so none may change.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from opforge.digests import file_digest
from opforge.errors import Error
from opforge.tables import read_table

FORMAT = 1
"""Goes up only when an older reader would go wrong. Readers pass over keys that are new to them."""

FOLDER = "_opforge"
"""Inside the package. Everything in it is made by the build."""
MANIFEST = f"{FOLDER}/manifest.json"
MAX_BYTES = 16 << 20


def _inside(text: str) -> str:
    if text.startswith("/") or ".." in PurePosixPath(text).parts or "\0" in text:
        raise ValueError(f"has {text!r}, which is not a path inside the package")
    return text


def _all_inside(files: Mapping[str, str]) -> Mapping[str, str]:
    return {_inside(path): digest for path, digest in files.items()}


@dataclass(frozen=True)
class Library:
    operator: str
    platform: str
    archs: tuple[str, ...]
    abi_version: int
    path: Annotated[str, _inside]
    """From the package's folder, as is every path here."""
    digest: str
    toolkit: str = ""
    """The version of the vendor's toolkit that built it, if it has one."""
    links: tuple[str, ...] = ()
    """The names of the shared libraries that the machine must supply, beyond the C++ runtime."""
    needs: tuple[str, ...] = ()
    """The recipes that supplied some of them for the build."""
    bundled: Annotated[Mapping[str, str], _all_inside] = field(default_factory=dict)
    """The path and digest of each of the project's own shared libraries that it loads."""
    kernel: str = ""
    """Its name, such as cuda_hopper, unless it is the platform's plain one."""


@dataclass(frozen=True)
class Skip:
    operator: str
    platform: str
    reason: str
    kernel: str = ""


@dataclass(frozen=True)
class Manifest:
    opforge: str
    """The version that built the wheel."""
    libraries: tuple[Library, ...]
    skipped: tuple[Skip, ...]
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The tables of [tool.opforge] that still matter once the project is installed."""
    operators: tuple[str, ...] = ()
    """All that the build saw. The first release did not list them."""

    def covers(self, operator: str) -> bool:
        return operator in self.operators or not self.operators

    def kernels(self, operator: str, platform: str) -> list[str]:
        """Built or not, in the order in which they are tried."""
        names = {each.kernel for each in self._entries(operator, platform)}
        return [*sorted(filter(None, names)), *[platform] * ("" in names)]

    def entry(self, operator: str, platform: str, kernel: str = "") -> Library | Skip | None:
        name = "" if kernel == platform else kernel
        return next((e for e in self._entries(operator, platform) if e.kernel == name), None)

    def _entries(self, operator: str, platform: str) -> list[Library | Skip]:
        entries: tuple[Library | Skip, ...] = (*self.libraries, *self.skipped)
        return [each for each in entries if (each.operator, each.platform) == (operator, platform)]

    def text(self) -> str:
        document = {"format": FORMAT, **asdict(self)}
        return json.dumps(document, indent=2, default=str) + "\n"


@dataclass(frozen=True)
class _Head:
    format: int


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a manifest, so that the package still imports and its Python still runs."""

    reason: str
    newer: bool = False


def digest(path: Path) -> str:
    return f"sha256:{file_digest(path)}"


def read_manifest(root: Path) -> Manifest | Unreadable | None:
    """The manifest of the package in this folder, or None if it did not come from a wheel."""
    if not (root / FOLDER).is_dir():
        return None
    try:
        with (root / MANIFEST).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            return Unreadable("it is larger than the limit of 16 MiB")
        document = json.loads(data)
        if (version := read_table(_Head, document, "it", others=None).format) > FORMAT:
            return Unreadable(
                f"its manifest has format {version}, and this opforge reads up to {FORMAT}",
                newer=True,
            )
        return read_table(Manifest, document, "it", others=None)
    except OSError as error:
        return Unreadable(error.strerror or str(error))
    except (Error, ValueError, RecursionError) as error:
        return Unreadable(str(error).splitlines()[0])
