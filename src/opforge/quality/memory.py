"""Tensors in awkward layouts, and with guarded memory round them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.frameworks.torch.devices import TORCH_DTYPES
from opforge.quality.lists import itemwise
from opforge.runtime.adapter import Thunk, View, dense_strides

GUARD_BYTES = 16384

POISONS = (0xFF, 0x5A)
"""The first is NaN in every float type. No written element can match both."""

Layout = Callable[[Sequence[int]], tuple[tuple[int, ...], int]]
"""From a shape to strides and an offset, in elements."""


def _permuted(shape: Sequence[int], order: Sequence[int], padding: int = 0) -> tuple[int, ...]:
    """Strides for memory that holds the axes in this order, with the innermost one padded."""
    sizes = [shape[axis] + padding * (axis == order[-1]) for axis in order]
    return tuple(stride for _, stride in sorted(zip(order, dense_strides(sizes), strict=True)))


def _axes(shape: Sequence[int]) -> list[int]:
    return list(range(len(shape)))


LAYOUTS: dict[str, Layout] = {
    "contiguous": lambda shape: (dense_strides(shape), 0),
    "misaligned": lambda shape: (dense_strides(shape), 1),
    "transposed": lambda shape: (_permuted(shape, _axes(shape)[::-1]), 0),
    "sliced": lambda shape: (_permuted(shape, _axes(shape), padding=3), 0),
    "stepped": lambda shape: (tuple(2 * stride for stride in dense_strides(shape)), 0),
    "rows permuted": lambda shape: (
        _permuted(shape, _axes(shape)[:-1][::-1] + _axes(shape)[-1:], padding=16),
        0,
    ),
}


def channels_last(shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The second axis is innermost. In a matrix, where it is so already, the first is."""
    axes = _axes(shape)
    return _permuted(shape, axes[:1] + axes[2:] + axes[1:2] if len(axes) > 2 else axes[::-1]), 0


class Guarded:
    """Hands out tensors inside poisoned buffers, and notices writes to the rest of them."""

    def __init__(self, device: torch.device, poison: int) -> None:
        self._device = device
        self._poison = poison
        self._buffers: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def place(self, name: str, values: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self._empty(name, values.shape, values.dtype, *layout(values.shape)).copy_(values)

    def allocator(self, names: Sequence[str]) -> Callable[[View], Thunk]:
        """For a runner, which asks for its outputs in order and then for the workspace."""
        remaining = iter([*names, "the workspace"])
        return lambda view: (
            self._empty,
            (next(remaining), view.shape, TORCH_DTYPES[view.dtype], view.strides, 0),
        )

    def out_of_bounds_write(self) -> str | None:
        """Call it last: it overwrites the tensors, so that only writes outside them show."""
        for name, buffer, inside in self._buffers:
            inside.fill_(self._poison)
            if len(hits := (buffer != self._poison).nonzero()):
                at = int(hits[0]) - inside.storage_offset()
                return f"wrote out of bounds, at byte {at} of {name}, which has {inside.numel()}"
        return None

    def _empty(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int],
        offset: int,
    ) -> torch.Tensor:
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        width = dtype.itemsize
        size = 2 * GUARD_BYTES + (offset + span) * width
        buffer = torch.full((size,), self._poison, dtype=torch.uint8, device=self._device)
        start = GUARD_BYTES // width + offset
        byte_strides = (*(step * width for step in strides), 1)
        inside = buffer.as_strided((*shape, width), byte_strides, start * width)
        self._buffers.append((name, buffer, inside))
        return buffer.view(dtype).as_strided(tuple(shape), tuple(strides), start)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """[elements, bytes of each], in a way that compares NaNs as equal."""
    flat = tensor.new_empty(tensor.shape).copy_(tensor).reshape(-1, 1)
    return flat.view(torch.uint8)


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.equal(as_bytes(one), as_bytes(other))


def copied(value: Any) -> Any:
    """For a function that may overwrite its arguments."""
    return itemwise(lambda item: item.clone() if isinstance(item, torch.Tensor) else item, value)
