"""Turns an implementation's plan into something that runs on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor
from opforge.errors import KernelError
from opforge.frameworks.torch import compat, host
from opforge.frameworks.torch.devices import TORCH_DTYPES, Place, own_dtype
from opforge.runtime.adapter import Call, FunctionPlan, Prepared, Thunk, View
from opforge.runtime.site import as_callable as as_callable

Runner = Callable[..., Any]
Allocator = Callable[[View], Thunk]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return (
        tuple(result) if isinstance(result, tuple | list) else () if result is None else (result,)
    )


def as_result(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def make_runner(
    contract: Contract,
    impl: str,
    prepared: Prepared,
    call: Call,
    place: Place,
    allocator: Allocator | None = None,
) -> Any:
    """A callable, or one of the engine's plans. `allocator` gives the outputs and workspace."""
    if isinstance(prepared, FunctionPlan):
        return _function_runner(contract, impl, prepared.function, call)
    allocators = [
        *map(allocator or place.allocator, prepared.allocated),
        *map(place.allocator, prepared.copies),
    ]
    stream = place.access.stream and (place.access.stream, (place.device.number,))
    prepared.plan.bind(host.attach(), allocators, stream, place.access.capturing)
    return prepared.plan


def _fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )


def _function_runner(contract: Contract, impl: str, function: Runner, call: Call) -> Runner:
    """Holds a function's outputs to the contract: new, contiguous, and as it states them."""
    expected = [(spec.shape, TORCH_DTYPES[spec.dtype], spec.bounded) for spec in call.outputs]

    def fits(output: Any, shape: tuple[int, ...], dtype: torch.dtype, bounded: bool) -> bool:
        if not isinstance(output, torch.Tensor) or output.dtype != dtype:
            return False
        if bounded and output.ndim > 0:
            return output.shape[1:] == shape[1:] and len(output) <= shape[0]
        return output.shape == shape

    def run(*args: Any) -> Any:
        outputs = as_tuple(function(*args))
        if len(outputs) != len(expected) or not all(
            fits(output, *wanted) for output, wanted in zip(outputs, expected, strict=True)
        ):
            raise KernelError(
                f"{contract.name}: {impl} returned something other than what the contract states",
                needs=", ".join(map(repr, call.outputs)) or "None",
                found=", ".join(map(_show, outputs)) or "None",
            )
        taken = [args[index] for index in contract.tensors if args[index] is not None]
        for output in outputs:
            taken.append(_standalone(output, taken))
        return as_result(taken[len(taken) - len(outputs) :])

    return run


def _standalone(output: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    if (
        not output.is_contiguous()
        or output.storage_offset()
        or output.is_neg()
        or output.is_conj()
        or any(compat.shares_memory(output, other) for other in others)
    ):
        return _fresh_copy(output)
    # Autograd would forbid later in-place edits of a view.
    return output.detach() if compat.may_be_view(output) else output


def _show(output: Any) -> str:
    if isinstance(output, torch.Tensor):
        return repr(Tensor(tuple(output.shape), own_dtype(output.dtype)))
    return type(output).__name__
