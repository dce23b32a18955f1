"""What a framework's adapter tells the runtime about a call, and what it gets back."""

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


class Device(NamedTuple):
    framework: str
    type: str
    """As the framework names it."""
    number: int
    platform: Platform | None
    arch: str | None


class View(Tensor):
    """An argument with its layout in memory."""

    __slots__ = ("alignment", "contiguous", "strides")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        strides: tuple[int, ...],
        alignment: int,
        contiguous: bool,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.bounded = False
        self.strides = strides
        self.alignment = alignment
        self.contiguous = contiguous


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def fresh(tensor: Tensor) -> View:
    """The layout of a newly allocated tensor."""
    return View(tensor.shape, tensor.dtype, dense_strides(tensor.shape), FRESH_ALIGNMENT, True)


class Call(NamedTuple):
    values: list[Any]
    """The arguments in the contract's order, each tensor as a View."""
    outputs: tuple[Tensor, ...]
    device: Device


class NativePlan(NamedTuple):
    plan: "_caller.Plan"
    copies: list[int]
    """The arguments to replace with fresh contiguous copies."""
    outputs: list[View]
    """What to allocate: the outputs, then the size of each bounded one."""


class LaunchPlan(NamedTuple):
    """A Python function that is given its outputs, as a native kernel is."""

    launch: Callable[..., None]
    copies: list[int]
    outputs: list[View]


class FunctionPlan(NamedTuple):
    """A Python function that takes any layout, all by position, and returns its own outputs."""

    function: Callable[..., Any]


Prepared = NativePlan | LaunchPlan | FunctionPlan
