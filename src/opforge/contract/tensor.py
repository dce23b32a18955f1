"""A tensor as a contract sees it: a shape and a dtype."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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

    __slots__ = ("bounded", "dtype", "shape")

    def __init__(self, shape: tuple[Size, ...], dtype: DType, bounded: bool = False) -> None:
        self.shape = shape
        self.dtype = dtype
        self.bounded = bounded

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    def like(self, shape: Sequence[Size] | None = None, dtype: DType | None = None) -> "Tensor":
        """A new contiguous output on this tensor's device, by default of its shape and dtype."""
        if shape is None:
            return Tensor(self.shape, dtype or self.dtype)
        if len(shape) > 0 and isinstance(shape[0], AtMost):
            return Tensor((shape[0].bound, *shape[1:]), dtype or self.dtype, bounded=True)
        return Tensor(tuple(shape), dtype or self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
