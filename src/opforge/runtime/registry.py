"""The operators that this process knows, with what plugins have added to them."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from opforge import platforms
from opforge.contract import Contract
from opforge.errors import Error, check_known, suggestion
from opforge.project.kernels import REFERENCE, TRITON
from opforge.project.model import OperatorFolder, Project, open_library
from opforge.runtime import _caller
from opforge.runtime.implementations import Implementation, Native, Python, own_implementations


class Addition(NamedTuple):
    package: str
    """Empty if the operator was named bare."""
    name: str
    id: str
    make: Callable[[OperatorFolder], Implementation]


additions: list[Addition] = []
_packages: dict[str, dict[str, "Operator"]] = {}


class Operator:
    def __init__(self, folder: OperatorFolder) -> None:
        self.folder = folder
        self.name = folder.name
        self.package = folder.project.package
        self._added: dict[Addition, Implementation] = {}

    @cached_property
    def own(self) -> tuple[Implementation, ...]:
        return tuple(own_implementations(self.folder))

    def checked_contract(self) -> Contract:
        """The contract, with what it says of other operators held against the project."""
        contract, known = self.folder.contract, self.folder.project.operators
        forward = contract.backward_of
        implied = self.name.lower() == f"{forward}_backward".lower()
        others = [name for name in known if name != self.name]
        if forward is not None and not implied:
            problem = f"{self.name} has backward_of={{}}, which is no other operator of"
            check_known([forward], others, f"{problem} {self.package}")
        return contract

    def implementations(self) -> tuple[Implementation, ...]:
        """Plugins' first, the latest foremost: whoever installs one wants it to run."""
        added: dict[str, Implementation] = {}
        name, packages = self.name.lower(), ("", self.package.lower())
        for addition in reversed(additions):
            if addition.name == name and addition.package in packages:
                if addition not in self._added:
                    self._added[addition] = addition.make(self.folder)
                added.setdefault(addition.id, self._added[addition])
        return (*added.values(), *(own for own in self.own if own.id not in added))

    def reference(self) -> Callable[..., Any] | None:
        for own in self.own:
            if isinstance(own, Python) and own.id == REFERENCE:
                return own.function
        return None


def enrol(project: Project) -> dict[str, Operator]:
    """Make a project's operators known, in place of an earlier load of that package."""
    operators = {name: Operator(folder) for name, folder in project.operators.items()}
    _packages[project.package] = operators
    return operators


@cache
def library() -> dict[str, Operator]:
    return enrol(open_library())


def operators() -> Iterator[Operator]:
    library()
    for package in list(_packages.values()):
        yield from package.values()


def operator_names() -> set[str]:
    """Bare and full names, in lower case."""
    return {
        name.lower()
        for operator in operators()
        for name in (operator.name, f"{operator.package}::{operator.name}")
    }


def implementation_ids() -> set[str]:
    return {
        *(REFERENCE, TRITON, *(f"vendor.{name}" for name in platforms.known())),
        *(addition.id for addition in additions),
        *(own.id for operator in operators() for own in operator.own),
    }


def register(
    op: str,
    impl: str,
    source: Callable[..., Any] | str | os.PathLike[str],
    *,
    platform: str | None = None,
    plan: Callable[..., str | None] | None = None,
) -> None:
    """Add an implementation to an operator, or replace the one with this id, from the next call on.

    op: `rms_norm`, or `package::name` for a package that may load later.
    impl: its id: `vendor.NAME` or `portable.NAME`.
    source: a function with the operator's parameters; or the path of a kernel's source file or
        finished library.
    platform: where it runs. Native code and vendor functions need one.
    plan: for a function: is given the arguments' descriptions, and returns a reason to decline.
    """
    if not all(isinstance(name, str) for name in (op, impl, platform or "")):
        raise Error("register takes the operator, the id and the platform as one name each")
    package, _, name = (part.strip().lower() for part in op.rpartition("::"))
    full_name, known = f"{package}::{name}" if package else name, operator_names()
    if full_name not in known and (not package or package in map(str.lower, _packages)):
        raise Error(
            f"cannot register {impl}: there is no operator {op!r}",
            fix=suggestion(full_name, known) + " A package that loads later needs package::name.",
        )
    identifier = impl.strip().lower()
    if not re.fullmatch(r"(vendor|portable)\.[a-z0-9_]+", identifier):
        raise Error(f"{impl!r} is not an implementation's id", needs="vendor.NAME or portable.NAME")
    target = platforms.get(platform) if platform else None
    if (target is None) == identifier.startswith("vendor."):
        raise Error(
            f"cannot register {impl}: vendor ids need platform=, and portable ids take none"
        )

    if callable(source):
        names = (target.name,) if target else ()

        def make(folder: OperatorFolder) -> Implementation:
            module = SimpleNamespace(**{folder.name: source}, plan=plan, PLATFORMS=names)
            return Python(folder, identifier, module)
    else:
        file = Path(source).resolve()
        if not file.is_file():
            raise Error(f"cannot register {impl}: there is no file {file}")
        if target is None or plan is not None:
            raise Error(f"cannot register {impl}: native code is a vendor's, and has its own plan")

        def make(folder: OperatorFolder) -> Implementation:
            return Native(folder, identifier, target, file)

    additions.append(Addition(package, name, identifier, make))
    _caller.clear_cache()
