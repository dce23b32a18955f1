"""The compiled caller, built from native/."""

from collections.abc import Callable
from typing import Any, type_check_only

from opforge.contract import DType
from opforge.runtime.adapter import Thunk

@type_check_only
class Plan:
    """An accepted plan. Its state is released when the last reference goes."""

    def workspace_bytes(self) -> int: ...
    def bind(
        self,
        outputs: list[Thunk],
        workspace: Thunk | None,
        stream: Thunk | None,
        capturing: Callable[[], bool] | None,
        /,
    ) -> None:
        """Say how each launch allocates and finds its stream."""

    def launch(self, *args: Any) -> Any:
        """Give None, one tensor or a tuple. Arguments must be laid out as they were planned."""

@type_check_only
class Site:
    def call(self, *args: Any) -> Any:
        """Run a user's call, or hand it to `observed` or `differentiable`."""

    def run(self, *args: Any) -> Any:
        """Run a call that the framework has already seen."""

    def watch(self, watcher: Callable[..., int], /) -> None:
        """From now on, add what this makes of a call's arguments to the key."""

def attach(
    exchange_table: object,
    tensor_type: type,
    parameter_type: type,
    dtypes: dict[Any, DType],
    observers: tuple[Callable[[], object], ...],
    is_lazy: Callable[[Any], bool],
    grad_enabled: Callable[[], bool],
    requires_grad_attribute: str,
    current_scope: Callable[[], object],
    parallel_for_address: int,
    thread_count_address: int,
    serial: bool,
    /,
) -> None: ...
def site(
    kinds: bytes,
    choose: Callable[..., tuple[object, object, Callable[[], int] | None, int]],
    observed: Callable[..., Any],
    differentiable: Callable[..., Any],
    irregular: Callable[..., Any],
    /,
) -> Site:
    """Make an operator's entry points. Every callback takes the call's arguments.

    choose: on a cache miss; gives the runner, the trace record, a function for the current
        device's index (None if there is one device) and the index that the call needs.
    observed: the framework must see the call, or an argument is not plainly of its kind.
    differentiable: a tensor needs a gradient.
    irregular: `run` cannot read a tensor, or another device is current.
    """

def plan(
    kernel_address: int,
    kinds: bytes,
    values: list[Any],
    device_type: int,
    device_index: int,
    error: Callable[[str, str], Exception],
    /,
) -> Plan | str | int:
    """Give a Plan, the reason for declining, or the mask of arguments to copy.

    A tensor's value is (shape, strides, dtype code, dtype bits, alignment).
    """

def cache_info() -> tuple[int, int, int, int]: ...
def clear_cache() -> None: ...
def resize_cache(capacity: int, /) -> None: ...
