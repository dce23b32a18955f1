"""The engine in core/, as native/ and each framework's native/ show it to Python."""

from collections.abc import Callable, Sequence
from typing import Any, type_check_only

from opforge.contract import DType
from opforge.runtime.adapter import Thunk
from opforge.runtime.scope import Record, Scope
from opforge.runtime.site import Chosen

@type_check_only
class Host: ...

def host(
    tensor_type: type,
    describe: Callable[[Any], tuple[int, Sequence[int], Sequence[int] | None, DType, int, int]],
    dtypes: dict[Any, DType],
    current_scope: Callable[[], Scope] | None,
    copy: Callable[[Any, Any], object] | None = None,
    shorten: Callable[[Any, int], Any] | None = None,
    mark_written: Callable[[tuple[Any, ...]], object] | None = None,
    count_threads: Callable[[], int] | None = None,
    exchange_table: object = None,
    parallel_loop: tuple[int, int] = (0, 0),
    was_forked: bool = False,
    /,
) -> Host:
    """A framework's callbacks. One that never launches a Plan needs only the first four.

    describe: a tensor's address, shape, strides in elements (None if contiguous), dtype, and
        DLPack's device type and index. It raises for a tensor that has none.
    copy: (to, from). shorten: (bounded output, length) gives the output to return.
    mark_written: is told of the arguments that a kernel has written in place.
    count_threads: how many of the engine's own threads a kernel may use.
    exchange_table: DLPack's capsule, a quicker `describe`.
    parallel_loop: the addresses of the framework's loop and thread count, in place of the engine's.
    """

@type_check_only
class Plan:
    """An accepted plan. Its state is released when the last reference goes."""

    def needs(self) -> tuple[int, list[tuple[int, ...] | None]]:
        """The workspace's size, and for each tensor, outputs too, the strides of any copy of it."""

    def bind(
        self,
        host: Host,
        allocators: list[Thunk],
        stream: Thunk | None,
        capturing: Callable[[], bool] | None,
        /,
    ) -> None:
        """Say how each launch finds its stream and allocates: outputs, workspace, then copies."""

    def launch(self, *args: Any) -> Any:
        """Give None, one tensor or a tuple. Arguments must be laid out as they were planned."""

def plan(
    host: Host,
    name: str,
    impl: str,
    worker: int | Callable[..., None],
    strided: bool,
    kinds: bytes,
    names: list[bytes],
    bounded: list[int],
    values: tuple[Any, ...],
    device_and_threads: tuple[int, int, int],
    error: Callable[[bool, str, str], Exception],
    /,
) -> Plan | str:
    """For plans.make_plan."""

@type_check_only
class Site:
    def run(self, *args: Any) -> Any: ...
    def watch(self, watcher: Callable[..., bytes], /) -> None:
        """From now on, add what this makes of a call's arguments to the key."""

def site(
    host: Host, kinds: bytes, choose: Callable[..., Chosen], irregular: Callable[..., Any], /
) -> Site:
    """For site.Site."""

@type_check_only
class Tape:
    """Holds every tensor of the calls that it has recorded."""

    def run(self, site: Site, /, *args: Any) -> Any:
        """As site.run, and record the launch."""

    def note(self, function: Callable[..., Any], args: tuple[Any, ...], /) -> Any:
        """Call a function that works in place, and record the call."""

    def replay(self) -> list[Record] | None:
        """None, with nothing run, if a recorded call was more than one launch of native code."""

def tape() -> Tape: ...

@type_check_only
class Gate:
    def call(self, *args: Any) -> Any: ...

def gate(
    site: Site,
    observed: Callable[..., Any],
    differentiable: Callable[..., Any],
    observers: Sequence[Any],
    keyed_observers: Sequence[Any],
    parameter_type: type,
    is_lazy: Callable[[Any], bool],
    grad_enabled: Callable[[], bool],
    /,
) -> Gate:
    """A front end's fast path. A call goes to the site, or else to one of two functions.

    observed: an observer is active, or an argument is not plainly of its kind. An observer is a
        function, or a module's variables, the name of one, and the object that it is when idle.
        The keyed ones work by changing the thread's dispatch keys.
    differentiable: a tensor needs a gradient.
    """

def watch_keys(library: bytes, symbol: str, /) -> None:
    """While this variable of the thread is zero, gates need not ask their keyed observers."""

def cache_info() -> tuple[int, int, int, int]: ...
def clear_cache() -> None: ...
def resize_cache(capacity: int, /) -> None: ...
