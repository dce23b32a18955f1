"""Reads [tool.opforge] and an operator's build.toml."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from opforge import platforms, toml
from opforge.errors import Error, suggestion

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
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    include: tuple[Path, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[Path, ...] = ()
    needs: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    sources: tuple[tuple[Path, str], ...] = ()
    """Each pattern, after the folder that it starts at."""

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
    require: tuple[str, ...] = ()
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
    check_keys(table, ("package", "require", "build", *SECTIONS), where)
    check_text(table, path)
    if not isinstance(table.get("package", ""), str):
        raise Error(f"package under {where} must be a string", found=repr(table["package"]))
    return Settings(
        package=table.get("package"),
        require=tuple(platforms.get(name).name for name in strings(table, "require", where)),
        build=parse_build(table.get("build", {}), path),
        sections={name: table.get(name, {}) for name in SECTIONS},
    )


def parse_build(table: Any, path: Path, kernels: Collection[str] = ()) -> BuildSettings:
    """Options for every platform, and a table of further ones for each platform or kernel.

    Paths start at the file.
    """
    where = f"the build settings in {path}"
    keys = [option.name.replace("_", "-") for option in fields(BuildOptions)]
    names = {*platforms.known(), *kernels}
    check_keys(table, [*(key for key in keys if key != "archs"), *names], where)
    check_text(table, path)
    tables = {}
    for name in table.keys() & names:
        check_keys(table[name], keys, f"the {name} build settings in {path}")
        tables[name] = _parse_options(table[name], path.parent, where)
    return BuildSettings(_parse_options(table, path.parent, where), tables)


def check_table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"{where} must be a table", found=repr(value))
    return value


def check_keys(table: Any, known: Collection[str], where: str) -> None:
    check_table(table, where)
    for key in table:
        if key not in known:
            raise Error(f"{key!r} is not a key of {where}", fix=suggestion(key, known))


def strings(table: Mapping[str, Any], key: str, where: str) -> tuple[str, ...]:
    value = table.get(key, [])
    if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
        raise Error(
            f"{key} under {where} is not a list of strings",
            needs=f'{key} = ["one", "another"]',
            found=repr(value),
        )
    return tuple(value)


def _parse_options(table: Mapping[str, Any], base: Path, where: str) -> BuildOptions:
    def folders(key: str) -> tuple[Path, ...]:
        paths = (base / os.path.expanduser(text) for text in strings(table, key, where))
        return tuple(Path(os.path.realpath(path)) for path in paths)

    return BuildOptions(
        flags=strings(table, "flags", where),
        link_flags=strings(table, "link-flags", where),
        include=folders("include"),
        libraries=strings(table, "libraries", where),
        library_dirs=folders("library-dirs"),
        needs=strings(table, "needs", where),
        archs=strings(table, "archs", where),
        sources=tuple((base, pattern) for pattern in strings(table, "sources", where)),
    )
