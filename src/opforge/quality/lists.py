"""An argument may be a list of tensors. Here each of those goes by a name such as params[3]."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opforge.contract import Contract

Named = dict[str, torch.Tensor]


def items(name: str, value: Any) -> dict[str, Any]:
    """What an argument holds, by name: each item of a list, itself, or nothing for None."""
    if isinstance(value, list):
        return {f"{name}[{place}]": item for place, item in enumerate(value)}
    return {} if value is None else {name: value}


def argument_of(name: str) -> str:
    return name.partition("[")[0]


def named_tensors(contract: Contract, args: Sequence[Any], among: Iterable[int]) -> Named:
    return {
        name: tensor
        for index in among
        for name, tensor in items(contract.names[index], args[index]).items()
    }


def tensors_in(args: Iterable[Any]) -> list[torch.Tensor]:
    held = (item for arg in args for item in (arg if isinstance(arg, list) else (arg,)))
    return [item for item in held if isinstance(item, torch.Tensor)]


def itemwise(function: Callable[[Any], Any], value: Any) -> Any:
    return [*map(function, value)] if isinstance(value, list) else function(value)
