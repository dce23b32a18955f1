"""Works out the variables for one platform, in such a way that applying them twice is harmless."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge import platforms
from opforge.errors import Error
from opforge.platforms import shell
from opforge.platforms.base import Environment, Platform
from opforge.tables import check_table

_SEARCH_PATH = re.compile(r"(?!MANPATH$)\w*(PATH|_DIRS)|LD_PRELOAD")
"""In MANPATH an empty entry means the system's folders, where elsewhere it means the current."""
_SYSTEM_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/lib64")
"""Searched anyway. In front, as a distribution's SDK would put them, they hide a virtualenv."""


def read_defaults(section: Any, path: Path) -> dict[str, Environment]:
    """[tool.opforge.env], by platform. A list's paths, and the SDK's, start at the file."""
    defaults = {}
    for name, table in check_table(section, f"[tool.opforge.env] in {path}").items():
        where = f"[tool.opforge.env.{name}] in {path}"
        if not isinstance(table, dict):
            raise Error(
                f"{name} is under [tool.opforge.env] in {path}, which names no platform",
                fix="move it under [tool.opforge.env.PLATFORM]",
            )
        try:
            platform = platforms.get(name)
        except Error as error:
            raise Error(f"cannot use {where}: {error}") from None
        variables, paths = {}, {}
        for key, value in table.items():
            _check(key, value, where)
            if isinstance(value, list):
                paths[key] = [_from_file(path, text) for text in value]
            elif key in getattr(platform, "home_variables", ()) and str(value).strip():
                variables[key] = str(_from_file(path, str(value).strip()))
            else:
                variables[key] = str(value)
        defaults[platform.name] = Environment(variables, paths)
    return defaults


def _from_file(file: Path, text: str) -> Path:
    return Path(os.path.normpath(file.parent / os.path.expanduser(text)))


def _check(key: str, value: Any, where: str) -> None:
    if not re.fullmatch(shell.NAME, key):
        raise Error(
            f"{key!r} under {where} cannot be a variable's name",
            needs="letters, digits and underscores, and no digit first",
        )
    texts = value if isinstance(value, list) else [str(value) if type(value) is int else value]
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise Error(
            f"{key} under {where} cannot be a variable's value",
            needs="a string without NUL, a whole number, or a list of folders",
            found=repr(value),
            fix='put it in quotes, spelt as the program wants it: "1", "true", "12.10"',
        )
    if isinstance(value, list) and any(not text or os.pathsep in text for text in texts):
        raise Error(f"{key} under {where} must list one folder in each string", found=repr(value))


def compose(
    platform: Platform,
    defaults: Environment,
    environ: Mapping[str, str],
    conda: str | None = None,
    scripts: Sequence[Path] = (),
) -> dict[str, str | None]:
    """The final value of each variable that any step speaks of. None means that it is removed.

    The defaults come first, so that they can say where the SDK is.
    """
    fresh = {name: _tidy(name, value) for name, value in defaults.variables.items()}
    current = {**fresh, **environ}
    if conda is not None:
        current = _absorb(current, shell.activated(conda, current), keep_order=False)
    after = current
    for script in scripts:
        after = shell.sourced(script, after)
    current = _absorb(current, after, keep_order=True)

    sdk = platform.environment(current)
    current |= {name: value for name, value in sdk.variables.items() if not current.get(name)}
    spoken = {*defaults.variables, *sdk.variables}
    for name, folders in (*sdk.paths.items(), *defaults.paths.items()):
        if wanted := [folder for folder in _usable(folders) if folder not in _SYSTEM_FOLDERS]:
            # With PATH unset a shell still finds the system's programs, and should go on doing so.
            rest = current.get(name, os.defpath if name == "PATH" else "")
            current[name] = _joined([*wanted, *rest.split(os.pathsep)])
            spoken.add(name)
    changed = {name for name in {*current, *environ} if current.get(name) != environ.get(name)}
    return {name: current.get(name) for name in sorted(spoken | changed)}


def _usable(folders: Iterable[Path]) -> list[str]:
    """Those that exist, each under the first of its names."""
    by_target: dict[str, str] = {}
    for folder in filter(os.path.exists, folders):  # LD_PRELOAD lists files.
        if os.pathsep in str(folder):
            raise Error(
                f"{folder} cannot be on a search path, since its name holds a colon",
                fix="rename it, or reach it through a link",
            )
        by_target.setdefault(os.path.realpath(folder), str(folder))
    return list(by_target.values())


def _joined(entries: Iterable[str]) -> str:
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def _tidy(name: str, value: str) -> str:
    entries = value.split(os.pathsep)
    listed = _SEARCH_PATH.fullmatch(name) and (name.endswith("LIBRARY_PATH") or _paths(entries))
    return _joined(entries) if listed else value


def _paths(entries: Collection[str]) -> bool:
    """Names such as XPATH and CONFIG_PATH may hold other text, which must stay as it is."""
    return all(not entry or entry.startswith(("/", ".", "~")) for entry in entries)


def _absorb(
    before: Mapping[str, str], after: Mapping[str, str], keep_order: bool
) -> dict[str, str]:
    """What scripts made, less what they have merely said again."""
    result = dict(after)
    for name, value in after.items():
        if value == (old := before.get(name, "")):
            continue
        result[name] = value = _tidy(name, value)
        same_entries = set(value.split(os.pathsep)) == set(old.split(os.pathsep)) - {""}
        if _SEARCH_PATH.fullmatch(name) and same_entries:
            result[name] = _tidy(name, old) if keep_order else value
        elif old and _repeats(old, value):
            result[name] = old
    return result


def _repeats(old: str, new: str) -> bool:
    """Whether the new value is the old one between words that it holds, as with FLAGS+=" -g"."""
    before, after = (set(re.findall(r"[^\s:;,]+", text)) for text in (old, new))
    return old in new and after <= before
