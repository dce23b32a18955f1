"""Reads [tool.opforge] and an operator's build.toml."""

import codecs
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opforge import platforms
from opforge.errors import Error, suggestion

MAX_FILE_BYTES = 1 << 20
SECTIONS = ("env", "deps", "plugins")
"""Tables under [tool.opforge] that other parts of opforge read."""


@dataclass(frozen=True)
class BuildOptions:
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    include: tuple[Path, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[Path, ...] = ()
    needs: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()

    def __add__(self, other: "BuildOptions") -> "BuildOptions":
        joined = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        joined["archs"] = other.archs or self.archs
        return BuildOptions(**joined)


@dataclass(frozen=True)
class BuildSettings:
    common: BuildOptions = BuildOptions()
    by_platform: Mapping[str, BuildOptions] = field(default_factory=dict)

    def on(self, platform: str) -> BuildOptions:
        return self.common + self.by_platform.get(platform, BuildOptions())


@dataclass(frozen=True)
class Settings:
    package: str | None = None
    require: tuple[str, ...] = ()
    build: BuildSettings = BuildSettings()
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"{path} is larger than the limit of 1 MiB for a settings file")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"{path} is not valid TOML", found=str(error)) from None


def parse_settings(table: Any, path: Path) -> Settings:
    where = f"[tool.opforge] in {path}"
    check_keys(table, ("package", "require", "build", *SECTIONS), where)
    if not isinstance(table.get("package", ""), str):
        raise Error(f"package under {where} must be a string", found=repr(table["package"]))
    return Settings(
        package=table.get("package"),
        require=tuple(platforms.get(name).name for name in strings(table, "require", where)),
        build=parse_build(table.get("build", {}), path),
        sections={name: table.get(name, {}) for name in SECTIONS},
    )


def parse_build(table: Any, path: Path) -> BuildSettings:
    """Options for every platform, and a table of further ones for each. Paths start at the file."""
    where = f"the build settings in {path}"
    keys = [option.name.replace("_", "-") for option in fields(BuildOptions)]
    check_keys(table, [*(key for key in keys if key != "archs"), *platforms.known()], where)
    by_platform = {}
    for name in table.keys() & platforms.known():
        check_keys(table[name], keys, f"the {name} build settings in {path}")
        by_platform[name] = _parse_options(table[name], path.parent, where)
    return BuildSettings(_parse_options(table, path.parent, where), by_platform)


def check_keys(table: Any, known: Collection[str], where: str) -> None:
    if not isinstance(table, dict):
        raise Error(f"{where} must be a table", found=repr(table))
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
        return tuple(
            (base / Path(text).expanduser()).resolve() for text in strings(table, key, where)
        )

    return BuildOptions(
        flags=strings(table, "flags", where),
        link_flags=strings(table, "link-flags", where),
        include=folders("include"),
        libraries=strings(table, "libraries", where),
        library_dirs=folders("library-dirs"),
        needs=strings(table, "needs", where),
        archs=strings(table, "archs", where),
    )
