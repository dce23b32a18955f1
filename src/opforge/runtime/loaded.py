"""Loads a kernel library, making sure that no stale or wrong shared library runs in its place.

The dynamic loader never reads a path twice, and answers a request for a name with whichever library
first had that name. So a file that has changed since it was loaded is an error, and a kernel whose
library's name is taken gets a copy of itself that asks for the file instead.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opforge.build import inputs
from opforge.errors import BuildError, Error
from opforge.platforms.dynamic import SYSTEM_LIBRARY, file_at, loaded_file

if TYPE_CHECKING:
    from opforge.binaries.loader import Library


class _File(NamedTuple):
    path: str
    real_path: str
    stamp: inputs.Stamp
    own: bool
    """Whether it is a project's, which no other should be given for its name."""


_lock = threading.RLock()
_files: dict[Path, _File] = {}
"""What was loaded for kernels, under the names that the loader knows them by."""
_places: dict[object, Path] = {}
"""For the contents of a library and the files that it links, the one instance that all share."""


def load_alone(path: Path) -> Path:
    """For a library that links only the C and C++ runtimes. Raises BuildError if it is too late."""
    with _lock:
        file = _current(path, own=True)
        _load([], path, [file])
        return path


def load_linked(
    path: Path,
    own_libraries: Callable[[str], Path | None] = lambda name: None,
    elsewhere: Callable[[], Iterable[Path]] = tuple,
) -> Path:
    """Load a library with those that it links, and give the path to open it by.

    `own_libraries` gives the project's own file for a name. `elsewhere` gives folders to try where
    the loader's search fails. Raises BuildError if the process can only run other code.
    """
    from opforge.binaries.elf import Elf
    from opforge.binaries.loader import Library

    with _lock:
        file, plan = _current(path, own=True), _Plan(own_libraries, elsewhere)
        try:
            place = plan.place(Library(Elf(path), plan.process.program), file)
        except BuildError:
            raise
        except (Error, OSError) as error:
            fix = f"opforge abi check {path}"
            raise BuildError(f"cannot use {path}", found=str(error), fix=fix) from None
        _load(plan.first, place, plan.files)
        return place


class _Plan:
    """Decides which file serves each request in one kernel's tree. It loads nothing."""

    def __init__(
        self, own_libraries: Callable[[str], Path | None], elsewhere: Callable[[], Iterable[Path]]
    ) -> None:
        from opforge.binaries.loader import this_process

        self._own_libraries, self._elsewhere = own_libraries, elsewhere
        self.process = this_process()
        self.files: list[_File] = []
        self.first: list[Path] = []
        """To be loaded beforehand, so that their sonames answer for them."""

    def place(self, library: "Library", file: _File, has_namesake: bool = False) -> Path:
        """The path to load for a library: its own, a twin's, or a relinked copy's."""
        from opforge.runtime.relink import relinked

        elf = library.elf
        self.files.append(file)
        names = (name for name in elf.needed if not SYSTEM_LIBRARY.fullmatch(name))
        routes = {name: path for name in names if (path := self._route(name, library))}
        identity = (elf.path.name, file.stamp.contents, *routes.items())
        if routes or (has_namesake and any(elf.unique_symbol_offsets())):
            if identity not in _places or _places[identity].parent != Path("/proc/self/fd"):
                _places[identity] = relinked(elf, routes)
            return _places[identity]
        if has_namesake and not (identity in _places and loaded_file(_places[identity])):
            _places[identity] = elf.path
        return _places[identity] if has_namesake else elf.path

    def _route(self, name: str, needer: "Library") -> Path | None:
        """The path to ask for, if asking for the name would give the wrong library."""
        from opforge.binaries.elf import Elf
        from opforge.binaries.loader import Library

        own, found = self._own_libraries(name), self.process.search(name, needer)
        wanted = own or found
        file = _current(wanted, bool(own)) if wanted else None
        held = loaded_file(name)
        holder = _files.get(held) if held else None
        if wanted is None and holder and holder.own:
            wanted = self._elsewhere_or_fail(name, needer, holder)
            file = _current(wanted, own=False)
        if wanted is None or file is None or any(e.path == wanted for e in needer.ancestry()):
            return None
        if held and not (own or holder or _same_file(held, wanted)):
            return None  # The framework's copy of a vendor's runtime, which must be the only one.

        library = Library(Elf(wanted), needer)
        given = held or found
        contents = holder.stamp.contents if holder else given and _contents(given)
        is_other = contents != file.stamp.contents
        if held and is_other and _takes_symbols(held, library):
            if not own:
                return None
            raise BuildError(
                f"{needer.elf.path.name} cannot have its own {name}",
                found=f"{held} is loaded globally, and its functions would run instead",
                fix=f"rename the project's {name} and its functions, or link the other one",
            )
        place = self.place(library, file, has_namesake=bool(held) and is_other)
        if place == wanted and not is_other:
            return None
        if place == wanted and not held and library.elf.soname == name:
            self.first.append(place)
            return None
        return place

    def _elsewhere_or_fail(self, name: str, needer: "Library", holder: _File) -> Path:
        for folder in self._elsewhere():
            if os.path.isfile(folder / name):
                return folder / name
        raise BuildError(
            f"{needer.elf.path.name} needs {name}, which is not installed",
            found=f"only another project's own library of that name, {holder.path}",
            fix="add the folder of the right one to LD_LIBRARY_PATH",
        )


def _current(path: Path, own: bool) -> _File:
    """A file as it is now. Raises BuildError if this process has loaded an earlier one there."""
    if (stamp := inputs.stamp(str(path))) is None:
        raise BuildError(f"cannot use {path}", found="there is no such file")
    file = _File(str(path), os.path.realpath(path), stamp, own)
    # The loader is asked last: it can crash on a library that was overwritten in place.
    earlier = [e for e in _files.values() if e.path == file.path or e.real_path == file.real_path]
    if earlier:
        changed = any(each.stamp.contents != stamp.contents for each in earlier)
    else:
        changed = loaded_file(path) is not None and _was_replaced(file.real_path)
    if changed:
        raise BuildError(
            f"{file.real_path} has changed since this process loaded it",
            fix="start a new process: a shared library cannot be unloaded",
        )
    return file


def _load(first: Sequence[Path], library: Path, files: Iterable[_File]) -> None:
    with contextlib.suppress(OSError):  # The caller opens it next, and says why that fails.
        for path in (*first, library):
            ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_LOCAL)
    for file in files:
        if name := loaded_file(file.path):
            _files.setdefault(name, file)


def _was_replaced(real_path: str) -> bool:
    """Whether a file that someone else loaded from this path has since been removed from it."""
    with contextlib.suppress(OSError):
        return os.fsencode(f" {real_path} (deleted)\n") in Path("/proc/self/maps").read_bytes()
    return False


def _same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _contents(path: Path) -> str | None:
    stamp = inputs.stamp(str(path))
    return stamp.contents if stamp else None


def _takes_symbols(held: Path, library: "Library") -> bool:
    """Whether a loaded library would answer for this one's symbols, however this one is found."""
    everything, other = ctypes.CDLL(None), ctypes.CDLL(str(held), os.RTLD_LAZY | os.RTLD_NOLOAD)
    lookup = everything.dlsym
    lookup.argtypes, lookup.restype = (ctypes.c_void_p, ctypes.c_char_p), ctypes.c_void_p
    for symbol in map(os.fsencode, library.elf.symbols.exported):
        address = lookup(everything._handle, symbol)
        if address and address == lookup(other._handle, symbol) and file_at(address) == held:
            return True
    return False
