"""Generated Python: the objects that it names, and the guards under which it is right."""

import builtins
import contextlib
import enum
import itertools
import keyword
import linecache
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch

from opforge.models.tracing.graph import Unproved

_SINGLETONS = (type(None), bool, type(...), torch.dtype, enum.Enum)
_files = itertools.count()

_HOLDS = """\
def holds(self):
    try:
        return bool({visible} and ({hidden_now}() if {compiling}() else {hidden}))
    except Exception:  # What a guard reads is gone, or is now another kind of thing.
        return False
"""


def is_constant(value: Any) -> bool:
    """Whether it cannot change, so that a guard on its value covers all that is done with it."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return type(value) in (int, float, str, torch.device) or isinstance(value, _SINGLETONS)


def attribute(path: str, name: str) -> str:
    plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"{path}.{name}" if plain else f"getattr({path}, {name!r})"


class Program:
    """Guards are expressions over `self`, the module, and the objects that were given names."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.guards: dict[str, bool] = {}
        """Each guard, and whether torch.compile can follow it."""
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or value is ... or type(value) in (bool, int, str):
            return repr(value)
        if type(value) is float and math.isfinite(value):
            return repr(value)
        if id(value) not in self._names:
            hint = re.sub(r"\W", "_", str(getattr(value, "__name__", "constant")), flags=re.ASCII)
            name = self._names[id(value)] = f"_{len(self._names)}_{hint}"
            self.namespace[name] = value
        return self._names[id(value)]

    def require(self, guard: str) -> None:
        hidden = re.search(r"\.(__code__|__defaults__|__kwdefaults__|cell_contents)\b", guard)
        self.guards[guard] = not hidden

    @contextlib.contextmanager
    def trial(self) -> Iterator[dict[str, bool]]:
        """Collect this block's guards apart, for the caller to keep or not."""
        outer, self.guards = self.guards, {}
        try:
            yield self.guards
        finally:
            self.guards = outer

    def pin(self, path: str, value: Any) -> None:
        """Require that the path goes on giving this constant, or this very object."""
        by_value = is_constant(value) and not isinstance(value, _SINGLETONS)
        if by_value and value != value:
            raise Unproved("reads a NaN")
        self.require(f"{path} {'==' if by_value else 'is'} {self.name(value)}")

    def global_of(self, function: FunctionType, name: str) -> tuple[str, Any]:
        """The path and the value of a name that the function looks up among its globals."""
        scope = function.__globals__
        module = sys.modules.get(scope.get("__name__", ""))
        if name not in scope:
            if not hasattr(builtins, name):
                raise Unproved(f"uses {name}, which is not defined")
            self.guards[f"{name!r} not in {self.name(scope)}"] = False
            return attribute(self.name(builtins), name), getattr(builtins, name)
        if getattr(module, "__dict__", None) is scope:
            return attribute(self.name(module), name), scope[name]
        return f"{self.name(scope)}[{name!r}]", scope[name]

    def define(self, source: str) -> Any:
        """Run the source of one function, and give it. Tracebacks show its lines."""
        file = f"<opforge generated {next(_files)}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        defined: dict[str, Any] = {}
        exec(compile(source, file, "exec"), self.namespace, defined)
        return defined.popitem()[1]

    def checker(self) -> Callable[[Any], bool]:
        """A function that says whether every guard holds for a module.

        torch.compile traces it, and so compiles again when a guard fails. What it cannot trace,
        which is the inside of function objects, is checked as it compiles.
        """
        visible, hidden = (
            _all(guard for guard, traced in self.guards.items() if traced is wanted)
            for wanted in (True, False)
        )
        hidden_now = self.define(f"def hidden():\n    return {hidden}\n")
        source = _HOLDS.format(
            visible=visible,
            hidden=hidden,
            hidden_now=self.name(torch.compiler.assume_constant_result(hidden_now)),
            compiling=self.name(torch.compiler.is_dynamo_compiling),
        )
        return self.define(source)  # type: ignore[no-any-return]


def _all(guards: Iterable[str]) -> str:
    return "(" + ("\n            and ".join(guards) or "True") + ")"
