"""Tells FlopCounterMode what an operator costs: the products in its reference."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract
from opforge.frameworks.torch import compat

_log = logging.getLogger("opforge")
_uncounted: set[str] = set()


def count(contract: Contract, reference: Callable[..., Any] | None, args: Sequence[Any]) -> int:
    """The reference runs on the meta device, so this computes nothing and overwrites nothing."""
    from torch.utils.flop_counter import FlopCounterMode

    problem = "it has no reference"
    # Where the products' sizes are data, as a group's rows are, it needs the integers' values.
    for with_integers in (False, True) if reference else ():
        try:
            with compat.without_modes(), FlopCounterMode(display=False) as counter:
                assert reference is not None
                contract.invoke(reference, [_stand_in(arg, with_integers) for arg in args])
            return int(counter.get_total_flops())
        except Exception as error:  # Counting must not fail a call that has worked.
            problem = f"its reference needs real tensors ({str(error).partition(chr(10))[0]})"
    if contract.name not in _uncounted:
        _uncounted.add(contract.name)
        _log.warning("opforge: the FLOPs of %s are counted as 0: %s", contract.name, problem)
    return 0


def _stand_in(arg: Any, with_integers: bool) -> Any:
    if isinstance(arg, torch.SymInt):
        return arg.node.hint  # int() would make a compiled graph depend on the value.
    if isinstance(arg, list):
        return [_stand_in(item, with_integers) for item in arg]
    if not isinstance(arg, torch.Tensor):
        return arg
    if with_integers and not (arg.is_floating_point() or arg.is_complex()):
        return arg.to("cpu", copy=True)
    shape = [_stand_in(size, with_integers) for size in arg.shape]
    return torch.empty(shape, dtype=arg.dtype, device="meta")
