"""What the contract means for fake tensors, vmap and autocast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor
from opforge.contract.autocast import casts
from opforge.contract.checks import symbolic_check
from opforge.contract.tensor import SymbolicShape
from opforge.errors import ArgumentError
from opforge.frameworks.torch import compat
from opforge.frameworks.torch.calls import common_device
from opforge.frameworks.torch.devices import TORCH_DTYPES, own_dtype, own_value
from opforge.frameworks.torch.runners import as_result

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def check(contract: Contract, args: Sequence[Any]) -> tuple[Any, ...]:
    """Run the contract on tensors that may have symbolic sizes and no memory."""
    common_device(contract, args)
    values = contract.map_tensors(_described, list(map(own_value, args)))
    token = symbolic_check.set(_can_hold)
    try:
        return contract.infer(values)
    finally:
        symbolic_check.reset(token)


def _described(tensor: torch.Tensor) -> Tensor:
    return Tensor(SymbolicShape(tensor.shape), own_dtype(tensor.dtype), strides=tensor.stride())


def _can_hold(condition: Any) -> bool:
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    try:
        compat.check(condition)
    except RuntimeError:
        return False
    return True


def fake(contract: Contract, args: Sequence[Any]) -> Any:
    leading = contract.leading_tensor(args)

    def empty(output: Tensor) -> Any:
        shape, dtype = list(output.shape), TORCH_DTYPES[output.dtype]
        if output.strides is not None:
            return leading.new_empty_strided(shape, output.strides, dtype=dtype)
        if output.bounded:
            length = torch.library.get_ctx().new_dynamic_size()
            compat.check(length <= shape[0])
            shape[0] = length
        return leading.new_empty(shape, dtype=dtype)

    return as_result([output and empty(output) for output in check(contract, args)])


def vmap(
    contract: Contract,
    op: Callable[..., Any],
    batch_size: int,
    in_dims: Sequence[Any],
    args: Sequence[Any],
) -> tuple[Any, Any]:
    """One call for each slice: a contract says nothing of which axes are independent."""
    padded: list[Any] = [*in_dims, *[None] * (len(args) - len(in_dims))]
    dims = [
        (index, dim)
        for index in contract.holders
        if args[index] is not None
        for dim in (padded[index] if index in contract.lists else [padded[index]])
    ]
    if contract.bounded:
        raise ArgumentError(
            f"{contract.name}: vmap cannot stack outputs whose size depends on data"
        )
    for index, dim in dims:
        if index in contract.overwritten and dim is None:
            name = contract.names[index]
            raise ArgumentError(f"{contract.name}: {name} is overwritten, so vmap must map over it")

    def mapped(take: Callable[[torch.Tensor, int], torch.Tensor]) -> list[Any]:
        left = (dim for _, dim in dims)
        return contract.map_tensors(
            lambda tensor: tensor if (dim := next(left)) is None else take(tensor, dim), args
        )

    if batch_size == 0:
        slices = mapped(lambda arg, dim: arg.new_empty(arg.shape[:dim] + arg.shape[dim + 1 :]))
        outputs = contract.as_outputs(fake(contract, slices))
        stacked = [None if out is None else out.new_empty(0, *out.shape) for out in outputs]
    else:
        picks = (functools.partial(torch.select, index=item) for item in range(batch_size))
        columns = zip(*[contract.as_outputs(op(*mapped(pick))) for pick in picks], strict=True)
        stacked = [None if column[0] is None else torch.stack(column) for column in columns]
    return as_result(stacked), as_result([None if out is None else 0 for out in stacked])


def autocast(contract: Contract, args: Sequence[Any]) -> list[Any]:
    lower = own_dtype(torch.get_autocast_dtype(contract.leading_tensor(args).device.type))
    target, indices = casts(contract, args, lambda tensor: own_dtype(tensor.dtype), lower)
    return contract.map_tensors(lambda tensor: tensor.to(TORCH_DTYPES[target]), args, indices)


def uncast_test(contract: Contract) -> Callable[[Sequence[Any]], bool]:
    """A quick test that is true only of plain tensors that autocast would leave as they are."""
    kept = {TORCH_DTYPES[dtype] for dtype in contract.dtypes}
    if contract.autocast == "float32":
        kept &= {torch.float32}
    leading, shared = contract.leading, () if contract.autocast == "none" else contract.shared
    lowers = contract.autocast == "lower"

    def test(args: Sequence[Any]) -> bool:
        if type(first := args[leading]) not in _PLAIN:
            return False
        dtype = first.dtype
        for index in shared:
            if (arg := args[index]) is not None and (
                type(arg) not in _PLAIN or arg.dtype is not dtype
            ):
                return False
        return dtype in kept and not (
            lowers and dtype is not torch.get_autocast_dtype(first.device.type)
        )

    return test
