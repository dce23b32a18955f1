"""The public policy and trace blocks, which also reach what a backward pass calls."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping

from opforge.runtime import scope
from opforge.runtime.settings import Names, amended


class _Thread(threading.local):
    open_blocks = 0  # Counted, since the blocks of asyncio tasks need not close in order.
    was_multithreaded = True


_thread = _Thread()


@contextlib.contextmanager
def policy(
    *,
    prefer: Names | None = None,
    per_op: Mapping[str, Names] | str | None = None,
    allow: Names | None = None,
    deny: Names | None = None,
    strict: bool | None = None,
) -> Iterator[None]:
    """Decide which implementations run inside this block, in this thread or task.

    prefer: kinds or ids to try before the default order of vendor, portable, reference.
    per_op: an operator's whole order; what it leaves out never runs.
    allow, deny: platforms or ids.
    strict: the first choice in the order takes the call, or the call raises.

    A setting that is left out keeps the value of the enclosing block or the environment.
    """
    outer = scope.current.get().policy
    inner = amended(outer, prefer=prefer, per_op=per_op, allow=allow, deny=deny, strict=strict)
    with scope.following(inner), _backward_on_this_thread():
        yield


@contextlib.contextmanager
def trace() -> Iterator[list[scope.Record]]:
    """Give a list that gains a record for each call in this block, and in its backward pass."""
    with scope.trace() as calls, _backward_on_this_thread():
        yield calls


@contextlib.contextmanager
def _backward_on_this_thread() -> Iterator[None]:
    """PyTorch's device threads see no context variable.

    Our own nodes carry their scope, but compiled graphs and checkpoints' recomputation cannot.
    """
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    if _thread.open_blocks == 0:
        _thread.was_multithreaded = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
    _thread.open_blocks += 1
    try:
        yield
    finally:
        _thread.open_blocks -= 1
        if _thread.open_blocks == 0:
            torch.autograd.set_multithreading_enabled(_thread.was_multithreaded)
