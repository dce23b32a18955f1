"""Reads [tool.opforge] and an operator's build.toml."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from opforge import platforms, toml
from opforge.errors import Error
from opforge.project.kernels import anchored
from opforge.tables import Words, check_table, read_table

MAX_FILE_BYTES = 1 << 20
SECTIONS = ("env", "deps", "plugins")
"""Tables under [tool.opforge] that other parts of opforge read."""

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_ACCENTED = r"[\udcc0\udcc1\udcc4-\udcfc]"
_LATIN = re.compile(
    rf"(?<![^\0-\x7f]){_ACCENTED}(?![^\0-\x7f])|(?<=[a-zA-Z]){_ACCENTED}{{2}}(?=[a-zA-Z])"
)
"""Accented letters of Latin-1, which projects saved on Windows have: one amid ASCII, or two inside
a word. Damaged UTF-8 and East Asian encodings leave other bytes, or more together."""


@dataclass(frozen=True)
class BuildOptions:
    flags: Words = ()
    link_flags: Words = ()
    include: tuple[Path, ...] = ()
    libraries: Words = ()
    library_dirs: tuple[Path, ...] = ()
    needs: Words = ()
    archs: Words = ()
    sources: Words = ()

    def __add__(self, other: "BuildOptions") -> "BuildOptions":
        joined = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        joined["archs"] = other.archs or self.archs
        return BuildOptions(**joined)


@dataclass(frozen=True)
class BuildSettings:
    common: BuildOptions = BuildOptions()
    tables: Mapping[str, BuildOptions] = field(default_factory=dict)
    """By platform, or by the name of a further kernel."""

    def on(self, platform: str, kernel: str | None = None) -> BuildOptions:
        options = self.tables.get(platform, BuildOptions())
        if kernel not in (None, platform):  # The platform's sources are its plain kernel's.
            options = replace(options, sources=()) + self.tables.get(kernel, BuildOptions())
        return self.common + options


@dataclass(frozen=True)
class Settings:
    package: str | None = None
    require: Words = ()
    build: BuildSettings = BuildSettings()
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def read_toml(path: Path) -> dict[str, Any]:
    """Comments may be in any encoding. Values keep bytes that are not UTF-8, for check_text."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"{path} is larger than the limit of 1 MiB for a settings file")
        text = data.decode(json.detect_encoding(data), "surrogateescape")
        text = _LATIN.sub(
            lambda run: run[0].encode(errors="surrogateescape").decode("latin-1"), text
        )
        document = toml.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise Error(f"{path} is damaged", found=str(error), fix="save it as UTF-8") from None
    except ValueError as error:
        fix = "save it as UTF-8" if _STRAY_BYTE.search(text) else ""
        raise Error(f"{path} is not valid TOML", found=str(error), fix=fix) from None
    except RecursionError:
        raise Error(f"{path} nests its values too deeply to be read") from None
    if path.name == "pyproject.toml":
        check_table(document.get("tool", {}), f"tool in {path}")
    return document


def check_text(value: Any, path: Path) -> None:
    """Refuse what could not reach a command or a file's name as it was meant."""
    for text in _texts(value):
        if _STRAY_BYTE.search(text):
            found = repr(text.encode(errors="surrogateescape"))[1:]
            raise Error(
                f"{path} has a value that is not UTF-8", found=found, fix="save it as UTF-8"
            )
        if "\0" in text:
            raise Error(f"{path} has a wrong value", needs="text without NUL", found=repr(text))


def _texts(value: Any) -> Iterator[str]:
    values = [value]
    for each in values:  # Grows as it is read.
        if isinstance(each, str):
            yield each
        elif isinstance(each, dict):
            values += [*each, *each.values()]
        elif isinstance(each, list):
            values += each


def parse_settings(table: Any, path: Path) -> Settings:
    where = f"[tool.opforge] in {path}"
    check_text(check_table(table, where), path)
    build = parse_build(table.get("build", {}), path)
    sections = {name: table.get(name, {}) for name in SECTIONS}
    read = read_table(Settings, table, where, ("build", *SECTIONS), build=build, sections=sections)
    return replace(read, require=tuple(platforms.get(name).name for name in read.require))


def parse_build(table: Any, path: Path, kernels: Collection[str] = ()) -> BuildSettings:
    """Options for every platform, and a table of further ones for each platform or kernel."""
    check_text(table, path)
    names = {*platforms.known(), *kernels}
    common = _parse_options(table, path, "the build settings", others=names, archs=())
    tables = {
        n: _parse_options(table[n], path, f"the {n} build settings") for n in names & {*table}
    }
    return BuildSettings(common, tables)


def _parse_options(table: Any, path: Path, title: str, **fixed: Any) -> BuildOptions:
    """Paths start at the file."""

    def folders(paths: tuple[Path, ...]) -> tuple[Path, ...]:
        return tuple(Path(os.path.realpath(path.parent / os.path.expanduser(p))) for p in paths)

    options = read_table(BuildOptions, table, f"{title} in {path}", **fixed)
    return replace(
        options,
        include=folders(options.include),
        library_dirs=folders(options.library_dirs),
        sources=tuple(anchored(path.parent, entry) for entry in options.sources),
    )
