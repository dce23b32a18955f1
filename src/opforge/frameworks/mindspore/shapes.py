"""Runs a contract on shapes in which a graph leaves some sizes open, as -1.

This only has to give the outputs' dtypes and ranks, and the sizes that cannot change. The contract
runs again with the real sizes before each launch.
"""

from collections.abc import Sequence
from typing import Any

from opforge.contract import Contract, Tensor
from opforge.contract.checks import symbolic_check
from opforge.contract.tensor import SymbolicShape
from opforge.errors import ArgumentError

OPEN = -1


class _Unknown:
    """An open size, and whatever is computed from one. It guesses when Python insists."""

    def __init__(self, truth: bool) -> None:
        self._truth = truth
        self.guessed = False

    def __bool__(self) -> bool:
        self.guessed = True
        return self._truth

    def __index__(self) -> int:
        self.guessed = True
        return 1

    def __repr__(self) -> str:
        return "?"


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "and", "or", "xor"):
    setattr(_Unknown, f"__r{_name}__", lambda self, other: self)
    setattr(_Unknown, f"__{_name}__", lambda self, other: self)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "lshift", "rshift", "neg", "abs", "invert"):
    setattr(_Unknown, f"__{_name}__", lambda self, other=None: self)


def is_open(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) and OPEN in value.shape for value in values)


def infer_open(contract: Contract, values: Sequence[Any]) -> tuple[Tensor, ...]:
    token = symbolic_check.set(lambda condition: type(condition) is _Unknown or bool(condition))
    try:
        return _infer(contract, values, _Unknown(truth=True))
    except ArgumentError:
        return _infer(contract, values, _Unknown(truth=False))
    finally:
        symbolic_check.reset(token)


def _infer(contract: Contract, values: Sequence[Any], unknown: _Unknown) -> tuple[Tensor, ...]:
    def opened(tensor: Tensor) -> Tensor:
        sizes = (unknown if size == OPEN else size for size in tensor.shape)
        return Tensor(SymbolicShape(sizes), tensor.dtype)

    def closed(tensor: Tensor) -> Tensor:
        sizes = (OPEN if unknown.guessed or size is unknown else size for size in tensor.shape)
        return Tensor(tuple(sizes), tensor.dtype, tensor.bounded)

    given = [opened(value) if isinstance(value, Tensor) else value for value in values]
    return tuple(map(closed, contract.infer(given)))
