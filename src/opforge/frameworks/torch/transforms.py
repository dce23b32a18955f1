"""What the contract means for fake tensors, vmap and autocast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor
from opforge.contract.checks import symbolic_check
from opforge.contract.tensor import SymbolicShape
from opforge.errors import ArgumentError
from opforge.frameworks.torch import compat
from opforge.frameworks.torch.calls import common_device
from opforge.frameworks.torch.devices import TORCH_DTYPES, own_dtype, own_value
from opforge.frameworks.torch.runners import as_result, as_tuple

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def check(contract: Contract, args: Sequence[Any]) -> tuple[Tensor, ...]:
    """Run the contract on tensors that may have symbolic sizes and no memory."""
    common_device(contract, args)
    values = [
        Tensor(SymbolicShape(arg.shape), own_dtype(arg.dtype))
        if isinstance(arg, torch.Tensor)
        else own_value(arg)
        for arg in args
    ]
    token = symbolic_check.set(_can_hold)
    try:
        return contract.infer(values)
    finally:
        symbolic_check.reset(token)


def _can_hold(condition: Any) -> bool:
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    try:
        compat.check(condition)
    except RuntimeError:
        return False
    return True


def fake(contract: Contract, args: Sequence[Any]) -> Any:
    outputs = []
    for output in check(contract, args):
        shape = list(output.shape)
        if output.bounded:
            length = torch.library.get_ctx().new_dynamic_size()
            compat.check(length <= shape[0])
            shape[0] = length
        outputs.append(args[contract.leading].new_empty(shape, dtype=TORCH_DTYPES[output.dtype]))
    return as_result(outputs)


def vmap(
    contract: Contract,
    op: Callable[..., Any],
    batch_size: int,
    in_dims: Sequence[Any],
    args: Sequence[Any],
) -> tuple[Any, Any]:
    """One call for each slice: a contract says nothing of which axes are independent."""
    dims = {index: dim for index, dim in enumerate(in_dims) if isinstance(dim, int)}
    if contract.bounded:
        raise ArgumentError(
            f"{contract.name}: vmap cannot stack outputs whose size depends on data"
        )
    for index in contract.overwritten:
        if args[index] is not None and index not in dims:
            name = contract.names[index]
            raise ArgumentError(f"{contract.name}: {name} is overwritten, so vmap must map over it")

    def mapped(take: Callable[[torch.Tensor, int], torch.Tensor]) -> list[Any]:
        return [take(arg, dims[i]) if i in dims else arg for i, arg in enumerate(args)]

    if batch_size == 0:
        slices = mapped(lambda arg, dim: arg.new_empty(arg.shape[:dim] + arg.shape[dim + 1 :]))
        stacked = [out.new_empty(0, *out.shape) for out in as_tuple(fake(contract, slices))]
    else:
        picks = (functools.partial(torch.select, index=item) for item in range(batch_size))
        results = [as_tuple(op(*mapped(pick))) for pick in picks]
        stacked = [torch.stack(column) for column in zip(*results, strict=True)]
    return as_result(stacked), as_result([0] * len(stacked))


def autocast(contract: Contract, args: Sequence[Any]) -> list[Any]:
    """Cast the tensors that share a dtype. As in PyTorch, float64 is left alone."""
    values = list(args)
    shared = [index for index in contract.shared if args[index] is not None]
    dtypes = [args[index].dtype for index in shared]
    if contract.autocast == "none" or not shared or not all(d in _CASTABLE for d in dtypes):
        return values
    if overwritten := [index for index in shared if index in contract.overwritten]:
        target = args[overwritten[0]].dtype
    elif contract.autocast == "promote":
        target = functools.reduce(torch.promote_types, dtypes)
    elif contract.autocast == "lower":
        target = torch.get_autocast_dtype(args[contract.leading].device.type)
    else:
        target = torch.float32
    if own_dtype(target) not in contract.dtypes:
        if own_dtype(torch.float32) not in contract.dtypes:
            return values
        target = torch.float32
    for index in shared:
        if index not in overwritten:
            values[index] = args[index].to(target)
    return values
