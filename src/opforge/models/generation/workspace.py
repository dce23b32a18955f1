"""The memory of one running call. It is kept for the next, so that its graph can be used again."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opforge.models.generation.architecture import Architecture
from opforge.models.generation.graphs import Replay

_SMALLEST_CAPACITY = 256


class Layout(NamedTuple):
    rows: int
    dtype: torch.dtype
    device: torch.device
    heads: tuple[tuple[int, int], ...]
    """For each layer, the number of key heads and their size."""

    @classmethod
    def of(cls, architecture: Architecture, rows: int) -> "Layout":
        attentions = [layer.attention for layer in architecture.layers]
        heads = tuple((len(each.k.weight) // each.head_size, each.head_size) for each in attentions)
        return cls(rows, architecture.embedding.dtype, architecture.embedding.device, heads)


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """A tensor that was made in inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Workspace:
    """It holds none of the model's weights, so one that is moved or replaced is freed."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        rows, dtype, device, heads = layout

        def cache(count: int, size: int) -> torch.Tensor:
            return torch.empty(rows, count, capacity, size, dtype=dtype, device=device)

        with lasting():
            self.buffers = [(cache(*each), cache(*each)) for each in heads]
            self.tokens = torch.zeros(rows, dtype=torch.int64, device=device)
            self.starts = torch.zeros_like(self.tokens)
            self.counters = torch.zeros(rows + 1, dtype=torch.int64, device=device)
            """Each row's position and then the cache's slot, so that one launch advances all."""
            self.positions, self.slot = self.counters[:rows], self.counters[rows:]
        self.key: Any = None
        """That of the last step that was rehearsed here."""
        self.replay: Replay | None = None
        self._kept: dict[Any, torch.Tensor] = {}

    def keep(self, name: Any, value: torch.Tensor) -> torch.Tensor:
        """A copy, at the address that this name had in the last call."""
        kept = self._kept.get(name)
        if kept is None or kept.shape != value.shape:
            with lasting():
                kept = self._kept[name] = self.buffers[0][0].new_empty(value.shape)
        return kept.copy_(value)


class Pool:
    """The workspaces that no call is using."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def take(self, layout: Layout, length: int) -> Workspace:
        """Those that do not fit are freed. Changes to a list are atomic, so it needs no lock."""
        with contextlib.suppress(IndexError):
            while True:
                idle = self._idle.pop()
                if idle.layout == layout and idle.capacity >= length:
                    return idle
                del idle
        return Workspace(layout, _rounded(length))

    def give_back(self, workspace: Workspace) -> None:
        self._idle.append(workspace)


def _rounded(length: int) -> int:
    """Up by at most a quarter, so that prompts of similar lengths share a graph."""
    unit = max(_SMALLEST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // unit) * unit
