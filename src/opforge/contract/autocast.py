"""What a contract's `autocast` means under any framework's mixed precision."""

from collections.abc import Callable, Sequence
from typing import Any

from opforge.contract.dtypes import DType, bfloat16, float16, float32
from opforge.contract.operator import Contract

NARROW = (float16, bfloat16)


def casts(
    contract: Contract, args: Sequence[Any], dtype_of: Callable[[Any], DType], lower: DType
) -> tuple[DType, list[int]]:
    """A dtype, and the arguments to cast to it. Only those that share the operator's are cast.

    lower: the 16-bit dtype in force. As in PyTorch, a call with float64 is left alone.
    """
    shared = [(i, dtype_of(tensor)) for i, tensor in contract.each_tensor(args, contract.shared)]
    found = {dtype for _, dtype in shared}
    if contract.autocast == "none" or not found or not found <= {*NARROW, float32}:
        return lower, []
    if overwritten := [dtype for index, dtype in shared if index in contract.overwritten]:
        target = overwritten[0]
    elif contract.autocast == "lower":
        target = lower
    else:
        target = found.pop() if contract.autocast == "promote" and len(found) == 1 else float32
    if target not in contract.dtypes:
        target = float32
    read = {i for i, dtype in shared if i not in contract.overwritten and dtype != target}
    return target, sorted(read) if target in contract.dtypes else []
