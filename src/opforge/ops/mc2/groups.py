"""Process groups, which an operator knows by name."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from opforge import Error
from opforge.frameworks.torch import compat


def describe(group: Any) -> tuple[str | None, int, int]:
    """A group's name, this process's rank in it, and its size. A lone process has no name."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return None, 0, 1
    found = dist.group.WORLD if group is None else named(group) if isinstance(group, str) else group
    if not isinstance(found, dist.ProcessGroup):
        raise Error("group must be a process group that this process is in", found=repr(group))
    return found.group_name, dist.get_rank(found), dist.get_world_size(found)


def named(name: Any) -> Any:
    return compat.process_group(name)


def one_for_each_rank(rows: Sequence[int], size: int) -> list[int]:
    if len(rows) != size:
        raise Error("rows must have one entry for each rank", needs=f"{size}", found=repr(rows))
    return list(rows)


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    """Put round a collective, or the wait for one."""
    try:
        yield
    except RuntimeError as error:
        raise Error(
            "a collective failed",
            found=str(error).splitlines()[0],
            fix="see whether another rank has died, or was given other shapes",
        ) from error


class _Sum(torch.autograd.Function):
    """Has no derivative, so that asking for one raises rather than leaves out the other ranks."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, group: str) -> torch.Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        with communicating():
            dist.all_reduce(total, group=named(group))
        return total


def summed(part: torch.Tensor, group: str | None) -> torch.Tensor:
    apply: Callable[..., torch.Tensor] = _Sum.apply
    return part if group is None else apply(part, group)


def gathered(shard: torch.Tensor, group: str | None, rows: list[int], rank: int) -> torch.Tensor:
    blocks = [shard.new_zeros(count, *shard.shape[1:]) for count in rows]
    return summed(torch.cat([*blocks[:rank], shard, *blocks[rank + 1 :]]), group)
