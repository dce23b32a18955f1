"""LaunchOnly floats that change from one run of a compiled graph to the next.

torch.compile fixes the value of any float that an operator receives, unless it only meets tensors
in arithmetic. So a symbolic one goes to the overload `symbolic`, which decomposes to a
multiplication that puts it in a CPU tensor, and a `boxed` operator, which takes it out again.
Backward rules still get the number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract
from opforge.contract.signature import Kind

_SYMBOLS = (torch.SymFloat, torch.SymInt)
BOXES = "Tensor[] opforge_boxes, int[] opforge_places"
"""The first parameters of `boxed`: the numbers, and the index of the argument that each is."""


def places(contract: Contract) -> list[int]:
    parameters = enumerate(contract.parameters)
    return [index for index, each in parameters if each.launch_only and each.kind is Kind.FLOAT]


def symbolic_places(contract: Contract, args: Sequence[Any]) -> list[int]:
    return [index for index in places(contract) if isinstance(args[index], _SYMBOLS)]


def box(boxed: Callable[..., Any], symbolic: list[int], *args: Any) -> Any:
    boxes = [torch.ones((), dtype=torch.float64, device="cpu") * args[i] for i in symbolic]
    return boxed(boxes, symbolic, *[0.0 if i in symbolic else arg for i, arg in enumerate(args)])


def unbox(boxes: list[torch.Tensor], symbolic: list[int], args: Sequence[Any]) -> list[Any]:
    values = list(args)
    for index, number in zip(symbolic, boxes, strict=True):
        values[index] = number.item()
    return values


def chooser(contract: Contract, default: Any, symbolic: Any) -> Callable[..., Any]:
    """A function that calls whichever overload fits. Dynamo traces it."""
    indices = places(contract)

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It shows a symbol as a plain float.
            from torch.fx.experimental.symbolic_shapes import has_static_value

            varying = [args[i] is not None and not has_static_value(args[i]) for i in indices]
        else:
            varying = [isinstance(args[i], _SYMBOLS) for i in indices]
        return symbolic(*args) if any(varying) else default(*args)

    return call
