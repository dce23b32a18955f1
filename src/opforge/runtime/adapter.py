"""What a framework's adapter tells the runtime about a call, and what it gets back."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opforge.contract import DType, Tensor
from opforge.platforms import Platform

if TYPE_CHECKING:
    from opforge.runtime import _caller

Thunk = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and the arguments to call it with."""

FRESH_ALIGNMENT = 64
"""What every framework's allocator gives, on every device."""


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


class Device(NamedTuple):
    framework: str
    type: str
    """As the framework names it."""
    number: int
    platform: Platform | None
    arch: str | None
    threads: Callable[[], int] = count_cores
    """Gives how many threads a kernel may use on the host."""


class View(Tensor):
    """An argument with its layout in memory."""

    __slots__ = ("alignment", "contiguous")
    strides: tuple[int, ...]

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        strides: tuple[int, ...],
        alignment: int,
        contiguous: bool,
    ) -> None:
        super().__init__(shape, dtype, strides=strides)
        self.alignment = alignment
        self.contiguous = contiguous


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def fresh(tensor: Tensor, strides: tuple[int, ...] | None = None) -> View:
    """The layout of a newly allocated tensor, by default a contiguous one."""
    steps = strides or dense_strides(tensor.shape)
    return View(tensor.shape, tensor.dtype, steps, FRESH_ALIGNMENT, not strides)


class Call(NamedTuple):
    values: list[Any]
    """The arguments in the contract's order, each tensor as a View."""
    outputs: tuple[Any, ...]
    """A Tensor for each, or None where it is absent."""
    device: Device
    private_layout: str | None = None
    """Says so, if an argument is in a vendor's format that its strides do not describe."""


class Planned(NamedTuple):
    """The engine's plan, for a kernel or for a Python function that is given its outputs."""

    plan: "_caller.Plan"
    values: list[Any]
    """The arguments as it will see them, with a fresh View for each that is copied."""
    allocated: list[View]
    """The outputs that are present, the size of each bounded one, and then any workspace."""
    copies: list[View]


Prepared = Planned | Callable[..., Any]
"""Or a Python function that takes any layout, all by position, and returns its own outputs."""
