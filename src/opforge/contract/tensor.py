"""A tensor as a contract sees it: a shape, a dtype and the order of its axes in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opforge.contract.checks import Unmet
from opforge.contract.dtypes import DType

Size = Any
"""An int or, under tracing, the framework's symbolic integer."""


class AtMost(NamedTuple):
    bound: Size


def at_most(bound: Size) -> AtMost:
    """An output's first size, when only the data can tell it. The kernel reports the real one."""
    return AtMost(bound)


class SymbolicShape(tuple[Size, ...]):
    """A shape whose == gives one symbolic condition, where a tuple's would fix every size."""

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        same: Any = True
        for mine, theirs in zip(self, other, strict=True):
            same = same & (mine == theirs)
        return same

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return SymbolicShape(item) if isinstance(index, slice) else item

    def __add__(self, other: tuple[Size, ...]) -> "SymbolicShape":
        return SymbolicShape((*self, *other))

    __hash__ = tuple.__hash__


class Tensor:
    """The shape and dtype of an argument or an output."""

    __slots__ = ("bounded", "dtype", "shape", "strides")

    def __init__(
        self,
        shape: tuple[Size, ...],
        dtype: DType,
        bounded: bool = False,
        strides: tuple[Size, ...] | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.bounded = bounded
        self.strides = strides
        """In elements. None stands for a contiguous tensor's."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def dim_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory: (0, 2, 3, 1) for channels-last.

        An axis of size 1, or a broadcast one, has no place in memory, and stays where it is.
        """
        order, strides = list(range(self.ndim)), self.strides
        if strides is not None:
            placed = [axis for axis in order if self.shape[axis] != 1 and strides[axis] != 0]
            by_stride = sorted(placed, key=lambda axis: -strides[axis])
            for place, axis in zip(placed, by_stride, strict=True):
                order[place] = axis
        return tuple(order)

    def like(
        self,
        shape: Sequence[Size] | None = None,
        dtype: DType | None = None,
        *,
        dim_order: Sequence[int] | None = None,
    ) -> "Tensor":
        """A new output on this tensor's device, by default contiguous and of its shape and dtype.

        x.like(dim_order=x.dim_order) keeps the memory format of x.
        """
        bounded = False
        if shape is None:
            shape = self.shape
        elif bounded := len(shape) > 0 and isinstance(shape[0], AtMost):
            shape = (shape[0].bound, *shape[1:])
        else:
            shape = tuple(shape)
        strides = None if dim_order is None else _dense_strides(shape, tuple(dim_order))
        return Tensor(shape, dtype or self.dtype, bounded, strides)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _dense_strides(shape: Sequence[Size], dim_order: tuple[int, ...]) -> tuple[Size, ...] | None:
    axes = tuple(range(len(shape)))
    if tuple(sorted(dim_order)) != axes:
        raise Unmet(f"dim_order={dim_order} is no order of an output's {len(axes)} axes")
    if dim_order == axes:
        return None
    strides, step = {}, 1
    for axis in reversed(dim_order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides[axis] for axis in axes)
