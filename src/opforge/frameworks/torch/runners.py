"""Turns an implementation's plan into something that runs on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor
from opforge.errors import KernelError
from opforge.frameworks.torch import compat, host
from opforge.frameworks.torch.devices import TORCH_DTYPES, Place, own_dtype
from opforge.runtime.adapter import Call, Planned, Prepared, Thunk, View, dense_strides

Runner = Callable[..., Any]
Allocator = Callable[[View], Thunk]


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
    if not isinstance(prepared, Planned):
        return _function_runner(contract, impl, prepared, call)
    allocators = [
        *map(allocator or place.allocator, prepared.allocated),
        *map(place.allocator, prepared.copies),
    ]
    stream = place.access.stream and (place.access.stream, (place.device.number,))
    prepared.plan.bind(host.attach(), allocators, stream, place.access.capturing)
    return prepared.plan


def _function_runner(contract: Contract, impl: str, function: Runner, call: Call) -> Runner:
    """Holds a function's outputs to the contract: new, and laid out as it states them."""
    specs = call.outputs

    def run(*args: Any) -> Any:
        outputs = contract.as_outputs(function(*args))
        if len(outputs) != len(specs) or not all(map(_fits, outputs, specs)):
            raise KernelError(
                f"{contract.name}: {impl} returned something other than what the contract states",
                needs=", ".join(map(repr, specs)) or "None",
                found=", ".join(map(_show, outputs)) or "None",
            )
        taken, results = [tensor for _, tensor in contract.each_tensor(args)], []
        for output, spec in zip(outputs, specs, strict=True):
            if spec is not None:
                output = _standalone(output, spec.strides, taken)
                taken.append(output)
            results.append(output)
        return as_result(results)

    return run


def _fits(output: Any, spec: Tensor | None) -> bool:
    if spec is None:
        return output is None
    if not isinstance(output, torch.Tensor) or output.dtype != TORCH_DTYPES[spec.dtype]:
        return False
    if spec.bounded and output.ndim > 0:
        return output.shape[1:] == spec.shape[1:] and len(output) <= spec.shape[0]
    return output.shape == spec.shape


def _standalone(
    output: torch.Tensor, strides: tuple[int, ...] | None, others: list[torch.Tensor]
) -> torch.Tensor:
    if (
        not (output.is_contiguous() if strides is None else output.stride() == strides)
        or output.storage_offset()
        or output.is_neg()
        or output.is_conj()
        or any(compat.shares_memory(output, other) for other in others)
    ):
        strides = dense_strides(output.shape) if strides is None else strides
        return output.new_empty_strided(output.shape, strides).copy_(output.detach())
    # Autograd would forbid later in-place edits of a view.
    return output.detach() if compat.may_be_view(output) else output


def _show(output: Any) -> str:
    if isinstance(output, torch.Tensor):
        return repr(Tensor(tuple(output.shape), own_dtype(output.dtype)))
    return "None" if output is None else type(output).__name__
