"""A project, and the operator folders in it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

from opforge import platforms
from opforge.contract import Contract
from opforge.errors import Error, suggestion
from opforge.platforms import Platform
from opforge.project.kernels import further_sources, kernel_files
from opforge.project.manifest import FOLDER, Manifest, Unreadable
from opforge.project.modules import Modules
from opforge.project.settings import (
    BuildOptions,
    BuildSettings,
    Settings,
    parse_build,
    read_toml,
)

LIBRARY_ROOT = Path(__file__).resolve().parents[1] / "ops"


class Project:
    """A package of operator folders, as it was when it was opened."""

    def __init__(
        self,
        package: str,
        root: Path,
        settings: Settings,
        home: Path | None,
        manifest: Manifest | Unreadable | None = None,
    ) -> None:
        self.package = package
        self.root = root
        """The package's folder."""
        self.home = home
        """The folder of pyproject.toml. An installed package has none."""
        self.settings = settings
        self.manifest = manifest
        """What its wheel holds ready built, if it came from one."""
        self.modules = Modules(root)
        self.operators: dict[str, OperatorFolder] = {}
        for path in _scan(root):
            if twin := self.operators.get(path.name):
                raise Error(
                    f"{package} has two operators named {path.name}",
                    found=f"{twin.path}\n{path}",
                    fix="rename one of the folders and its function",
                )
            self.operators[path.name] = OperatorFolder(self, path)

    @property
    def compiles(self) -> bool:
        """Whether kernels may be built from its sources. A wheel leaves its build settings behind,
        and only the built-in library has none to lose."""
        return self.manifest is None or self.root == LIBRARY_ROOT

    @cached_property
    def packed_without_build(self) -> bool:
        """Whether an installer put it here, from a wheel that opforge had no part in making."""
        unknown = self.home is None and self.manifest is None and self.root != LIBRARY_ROOT
        return unknown and any(self.root.parent.glob("*.dist-info"))

    def owns(self, folder: Path) -> bool:
        """What a virtual environment holds is another's, even when it lies inside the project."""
        home = self.home or self.root
        return folder.is_relative_to(home) and "site-packages" not in folder.relative_to(home).parts

    def operator(self, name: str) -> "OperatorFolder":
        """The operator of this name, bare or as package::name."""
        package, _, bare = (part.strip().lower() for part in name.rpartition("::"))
        if package in ("", self.package.lower()):
            if exact := self.operators.get(name.rpartition("::")[2].strip()):
                return exact
            for folder in self.operators.values():
                if folder.name.lower() == bare:
                    return folder
        raise Error(
            f"{self.package} has no operator {name!r}", fix=suggestion(bare, self.operators)
        )

    def select(self, names: Iterable[str]) -> list["OperatorFolder"]:
        """The named operators, or all of them if none is named."""
        chosen = {folder.name: folder for folder in map(self.operator, names)}
        return list((chosen or self.operators).values())


@dataclass(frozen=True, eq=False)
class OperatorFolder:
    project: Project
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def contract(self) -> Contract:
        if is_reserved(self.name):
            raise Error(
                f"{self.name} cannot be an operator's name, since Python keeps such names",
                fix=f"rename {self.path} and its function",
            )
        module = self.project.modules.load(self.path / "op.py")
        contracts = [value for value in vars(module).values() if isinstance(value, Contract)]
        for contract in contracts:
            if contract.name == self.name:
                return contract
        raise Error(
            f"{self.path / 'op.py'} does not define {self.name}",
            needs="an @operator function with the name of its folder",
            found=", ".join(contract.name for contract in contracts) or "no @operator function",
            fix="rename the folder or the function",
        )

    def module(self, file_name: str) -> ModuleType | None:
        path = self.path / file_name
        return self.project.modules.load(path) if path.is_file() else None

    def kernels(self, platform: Platform) -> dict[str, Path]:
        """Each one's name and first file. A further kernel needs a table in build.toml, or else
        a copy that was kept as cpu_old.cc would run in place of cpu.cc."""
        files = kernel_files(self.path, platform)
        if files.keys() <= {platform.name}:
            return files
        declared = {platform.name, *self._own_settings().tables}
        return {name: path for name, path in files.items() if name in declared}

    def undeclared(self) -> dict[Path, str]:
        """Files that define a kernel which nothing builds, with the table that each lacks."""
        firsts, unused = self._first_files(), dict[Path, str]()
        for platform in platforms.known().values():
            for name, path in kernel_files(self.path, platform).items():
                if path.resolve() in firsts or b"OPFORGE_KERNEL(" not in path.read_bytes():
                    continue
                if not any(os.fsencode(path.name) in first.read_bytes() for first in firsts):
                    unused.setdefault(path, name)
        return unused

    def sources(self, platform: Platform, kernel: str) -> list[Path]:
        """A kernel's first file, then those that its settings add, less any kernel's first."""
        first = kernel_files(self.path, platform)[kernel]
        if not (patterns := self.options(platform, kernel).sources):
            return [first]
        named, firsts = further_sources(platform, patterns), self._first_files()
        return [first, *(path for path in named if path.resolve() not in firsts)]

    def options(self, platform: Platform, kernel: str | None = None) -> BuildOptions:
        """The project's settings for a kernel, by default the plain one, and then its own."""
        return self.project.settings.build.on(platform.name) + self.own_options(platform, kernel)

    def own_options(self, platform: Platform, kernel: str | None = None) -> BuildOptions:
        return self._own_settings().on(platform.name, kernel)

    def _first_files(self) -> set[Path]:
        known = platforms.known().values()
        return {path.resolve() for each in known for path in self.kernels(each).values()}

    def _own_settings(self) -> BuildSettings:
        if not (path := self.path / "build.toml").is_file():
            return BuildSettings()
        known = platforms.known().values()
        names = [name for each in known for name in kernel_files(self.path, each)]
        return parse_build(read_toml(path), path, names)


def is_reserved(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _scan(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # A symbolic link back up the tree.
        return
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    for name in names:
        if name.startswith(".") or name in ("__pycache__", FOLDER):
            continue
        if (folder / name / "op.py").is_file():
            yield folder / name
        yield from _scan(folder / name, above | {real})
