"""Finds a binary's libraries in the order that glibc's loader does, without loading any."""

import contextlib
import functools
import importlib.util
import os
import platform
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opforge.binaries.elf import Elf
from opforge.errors import Error

FRAMEWORKS = ("torch", "torch_npu", "mindspore")
GLOBAL_LIBRARY = "libtorch_global_deps.so"
"""Importing torch loads this with RTLD_GLOBAL, and with it the CUDA and OpenMP runtimes."""
LOADER_CACHE = Path("/etc/ld.so.cache")


_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_LIBRARY_NAME = re.compile(r".*\.so(\.\d+)*")
_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")


@dataclass(frozen=True)
class Host:
    """A folder of libraries that the process will have loaded, or can: a framework's."""

    name: str
    libraries: dict[str, list[Path]]
    """By file name."""
    modules: tuple[Path, ...] = ()
    """The extension modules at the top of its package, which importing it loads."""

    @functools.cached_property
    def run_paths(self) -> dict[str, list[str]]:
        """Where its libraries look for each one that they need, which may be in another wheel."""
        found: dict[str, list[str]] = {}
        for paths in self.libraries.values():
            with contextlib.suppress(Error):
                library = Library(Elf(paths[0]), None)
                folders = _folders(library.elf.rpath or library.elf.runpath, library)
                for name in library.elf.needed:
                    found.setdefault(name, []).extend(folders)
        return found


@dataclass(eq=False)
class Library:
    elf: Elf
    loaded_by: "Library | None"
    host: str = ""
    """The host that supplied it, if the loader's own search did not."""
    needs: dict[str, "Library | None"] = field(default_factory=dict)
    """None for each that was not found."""
    obstacles: dict[str, Elf | Error] = field(default_factory=dict)
    """For a library that was not found: a file of its name that is of no use."""

    def ancestry(self) -> Iterator[Elf]:
        """Its own file, then those that led to its being loaded."""
        yield self.elf
        if self.loaded_by:
            yield from self.loaded_by.ancestry()


class Process:
    """A program, and what is loaded into it."""

    def __init__(self, program: Elf, hosts: Sequence[Host]) -> None:
        self.program = Library(program, None)
        self._by_name: dict[str, Library] = {}
        self._by_file: dict[str, Library] = {}
        if program.interpreter and os.path.isfile(program.interpreter):
            self._enrol(Library(Elf(Path(program.interpreter)), None))
        # A program's own libraries are the system's choice, unless the program is what is checked.
        self._hosts = () if program.path == python_program() else hosts
        self.global_scope = self._follow(self.program)
        self._hosts = hosts
        for name in re.findall(r"[^:\s]+", os.environ.get("LD_PRELOAD", "")):
            if preloaded := self._find(name, self.program):
                self.global_scope += self._follow(preloaded)

    def open(self, elf: Elf) -> list[Library]:
        """As dlopen would: the library, then all that it needs, breadth first."""
        return self._follow(self._enrol(Library(elf, self.program)))

    def search(self, name: str, needer: Library) -> Path | None:
        """The file that the loader would find, if nothing of that name were loaded."""
        paths = (Path(path).absolute() for path, _ in self._candidates(name, needer))
        for path in filter(os.path.isfile, paths):
            if Elf(path).processor == self.program.elf.processor:
                return path
        return None

    def _enrol(self, library: Library) -> Library:
        library = self._by_file.setdefault(os.path.realpath(library.elf.path), library)
        if library.elf.soname:
            self._by_name.setdefault(library.elf.soname, library)
        return library

    def _follow(self, root: Library) -> list[Library]:
        scope = [root]
        for library in scope:
            for name in library.elf.needed:
                if name not in library.needs:
                    library.needs[name] = self._find(name, library)
                if (found := library.needs[name]) and found not in scope:
                    scope.append(found)
        return scope

    def _find(self, name: str, needer: Library) -> Library | None:
        if name in self._by_name:
            return self._by_name[name]
        for path, host in self._candidates(name, needer):
            if not os.path.isfile(path):
                continue
            try:
                elf = Elf(Path(path))
                if elf.processor != self.program.elf.processor:
                    needer.obstacles.setdefault(name, elf)
                    continue
                self._by_name[name] = self._enrol(Library(elf, needer, host))
            except Error as error:  # The loader passes over another processor's file, but not this.
                needer.obstacles[name] = error
                return None
            return self._by_name[name]
        return None

    def _candidates(self, name: str, needer: Library) -> Iterator[tuple[str, str]]:
        if "/" in name:
            yield _expand(name, needer), ""
            return
        # A framework is imported first, so its libraries are there whatever a run path says.
        for host in self._hosts:
            yield from ((str(path), host.name) for path in host.libraries.get(name, ()))
        folders = []
        ancestor = needer if needer.elf.runpath is None else None
        while ancestor:
            folders += _folders(ancestor.elf.rpath, ancestor)
            ancestor = ancestor.loaded_by
        setting = os.environ.get("LD_LIBRARY_PATH", "").replace(";", ":")
        folders += _folders(setting, self.program) + _folders(needer.elf.runpath, needer)
        yield from ((os.path.join(folder, name), "") for folder in folders)
        if needer.elf.uses_default_folders:
            yield from ((path, "") for path in _cached_libraries().get(name, ()))
            yield from ((os.path.join(folder, name), "") for folder in _default_folders())
        for host in self._hosts:
            yield from (
                (os.path.join(folder, name), host.name) for folder in host.run_paths.get(name, ())
            )


def python_program() -> Path:
    return Path(sys.executable).resolve()


@functools.cache
def this_process() -> Process:
    return Process(Elf(python_program()), hosts=())


def host_at(folder: Path, name: str = "") -> Host:
    libraries: dict[str, list[Path]] = {}
    # auditwheel puts a package's bundled libraries beside it.
    for root in (folder, Path(f"{folder}.libs")):
        for parent, folders, files in os.walk(root):
            folders[:] = sorted(set(folders) - {"include", "stubs", "__pycache__"})
            for file in filter(_LIBRARY_NAME.fullmatch, files):
                libraries.setdefault(file, []).append(Path(parent, file))
    modules = sorted(folder.glob("_*.cpython-*.so")) if (folder / "__init__.py").exists() else ()
    return Host(name or str(folder), libraries, tuple(modules))


def installed_frameworks() -> list[Host]:
    """Found, and never imported."""
    specs = ((name, importlib.util.find_spec(name)) for name in FRAMEWORKS)
    return [
        host_at(Path(folder), name)
        for name, spec in specs
        if spec
        for folder in spec.submodule_search_locations or ()
    ]


def is_system_library(name: str) -> bool:
    paths = [*_cached_libraries().get(name, ()), *(f"{f}/{name}" for f in _default_folders())]
    return any(map(os.path.isfile, paths))


def _folders(search_path: str | None, owner: Library) -> list[str]:
    folders = search_path.split(":") if search_path else []
    return [_expand(folder, owner) or "." for folder in folders]


def _expand(text: str, owner: Library) -> str:
    path = owner.elf.path
    values = {
        "ORIGIN": str((path if owner.loaded_by else path.resolve()).absolute().parent),
        "LIB": _default_folders()[0].lstrip("/"),
        "PLATFORM": platform.machine(),
    }
    return _TOKEN.sub(lambda match: values[match[1] or match[2]], text)


@functools.cache
def _default_folders() -> tuple[str, ...]:
    multiarch = f"/lib/{platform.machine()}-linux-gnu"
    own = multiarch if os.path.isdir(multiarch) else "/lib64"
    return own, f"/usr{own}", "/lib", "/usr/lib"


@functools.cache
def _cached_libraries() -> dict[str, list[str]]:
    """What ldconfig has listed. The loader ignores a cache that it cannot read, and so do we."""
    libraries: dict[str, list[str]] = {}
    try:
        data = LOADER_CACHE.read_bytes()
        data = data[data.index(_CACHE_MAGIC) :]
        (count,) = struct.unpack_from("=I", data, len(_CACHE_MAGIC))
        for *offsets, capabilities in struct.iter_unpack("=4xII4xQ", data[48 : 48 + 24 * count]):
            name, path = (os.fsdecode(data[start : data.index(0, start)]) for start in offsets)
            if not capabilities:
                libraries.setdefault(name, []).append(path)
    except (OSError, ValueError, struct.error):
        return {}
    return libraries
