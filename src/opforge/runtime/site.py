"""One operator's entry point to the engine, for a framework whose calls come from Python."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from opforge.runtime import _caller, scope, selection
from opforge.runtime.adapter import Call, Prepared
from opforge.runtime.implementations import Implementation
from opforge.runtime.kernel import parameter_kinds
from opforge.runtime.registry import Operator
from opforge.runtime.settings import size_plan_cache


class Chosen(NamedTuple):
    """What the cache keeps for one kind of call. The compiled caller reads it by position."""

    runner: Any
    """A bound Plan, or a function of the call's arguments."""
    record: scope.Record
    current_index: Callable[[], int] | None = None
    """Gives the current device's index. None if there is one device."""
    device_index: int = 0


class Site(ABC):
    """`compiled.run(*args)` finds a call's plan and launches it. These are its slow paths."""

    def __init__(self, operator: Operator, host: "_caller.Host") -> None:
        size_plan_cache()
        self.operator = operator
        self.contract = operator.checked_contract()
        kinds = parameter_kinds(self.contract)
        self.compiled = _caller.site(host, kinds, self.choose, self.irregular)

    @abstractmethod
    def choose(self, *args: Any) -> Chosen:
        """On a miss: describe the call, and `select`."""

    @abstractmethod
    def irregular(self, *args: Any) -> Any:
        """Run a call whose arguments need converting, or whose device is not the current one."""

    def select(self, call: Call) -> tuple[Implementation, Prepared, scope.Record]:
        operator = self.operator
        implementation, prepared = selection.select(operator, call, scope.current.get().policy)
        if any(each.depends_on_launch_only for each in operator.implementations()):
            self.compiled.watch(self.rest_of_key)
        record = scope.Record(operator.name, operator.package, implementation.id)
        return implementation, prepared, record

    def rest_of_key(self, *args: Any) -> bytes:
        """More bytes for the plan cache's key. Called only after `compiled.watch`."""
        pairs = zip(self.contract.parameters, args, strict=True)
        return bytes(each.is_default(value) for each, value in pairs if each.launch_only)

    def run_uncached(self, *args: Any) -> Any:
        runner, record, _, _ = self.choose(*args)
        result = as_callable(runner)(*args)
        scope.current.get().record(record)
        return result


def as_callable(runner: Any) -> Callable[..., Any]:
    return getattr(runner, "launch", runner)  # type: ignore[no-any-return]
