"""Turns an implementation's plan into something that runs on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.contract import Contract, Tensor, uint8
from opforge.errors import ArgumentError, KernelError
from opforge.frameworks.torch.devices import TORCH_DTYPES, Place, own_dtype
from opforge.runtime.adapter import (
    Call,
    FunctionPlan,
    LaunchPlan,
    NativePlan,
    Prepared,
    Thunk,
    View,
    fresh,
)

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
    """A callable, or a bare native plan if the caller can launch that without Python."""
    if isinstance(prepared, FunctionPlan):
        return _function_runner(contract, impl, prepared.function, call)
    allocate = allocator or place.allocator
    if isinstance(prepared, LaunchPlan):
        launch = _python_launcher(contract, prepared, allocate)
    else:
        _bind(prepared, place, allocate)
        launch = prepared.plan.launch
    if isinstance(prepared, NativePlan) and not (
        prepared.copies or contract.overwritten or contract.bounded
    ):
        return prepared.plan
    if prepared.copies or contract.bounded:
        launch = _careful_runner(contract, impl, launch, prepared.copies)
    if contract.overwritten:
        launch = _overwriting_runner(contract, launch, call, prepared.copies)
    return launch


def as_callable(runner: Any) -> Runner:
    return getattr(runner, "launch", runner)  # type: ignore[no-any-return]


def _bind(prepared: NativePlan, place: Place, allocate: Allocator) -> None:
    workspace_bytes, access = prepared.plan.workspace_bytes(), place.access
    prepared.plan.bind(
        [allocate(view) for view in prepared.outputs],
        allocate(fresh(Tensor((workspace_bytes,), uint8))) if workspace_bytes else None,
        (access.stream, (place.device.number,)) if access.stream else None,
        access.capturing,
    )


def _python_launcher(contract: Contract, prepared: LaunchPlan, allocate: Allocator) -> Runner:
    thunks, launch = [allocate(view) for view in prepared.outputs], prepared.launch

    def run(*args: Any) -> Any:
        outputs = [function(*arguments) for function, arguments in thunks]
        launch(*args, *outputs)
        return as_result(outputs)

    return run


def _careful_runner(contract: Contract, impl: str, launch: Runner, copies: list[int]) -> Runner:
    """Copies awkward arguments in and overwritten ones back, and cuts bounded outputs."""
    count = len(contract.outputs)
    bounded = [contract.outputs.index(name) for name in contract.bounded]

    def run(*args: Any) -> Any:
        values = list(args)
        for index in copies:
            values[index] = _fresh_copy(args[index])
        results = as_tuple(launch(*values))
        for index in contract.overwritten:
            if index in copies:
                with torch.no_grad():
                    args[index].copy_(values[index])
        for index, size in zip(bounded, results[count:], strict=True):
            length, (bound, *rest) = int(size), results[index].shape
            if not 0 <= length <= bound:
                raise KernelError(
                    f"{contract.name}: {impl} reported an impossible length",
                    needs=f"0 to {bound}",
                    found=str(length),
                )
            results[index].resize_(length, *rest)
        return as_result(results[:count])

    return run


def _overwriting_runner(
    contract: Contract, launch: Runner, call: Call, copies: list[int]
) -> Runner:
    """Refuses arguments that overlap an overwritten one, and tells autograd what the kernel wrote.

    As in PyTorch, only contiguous tensors are compared, and the very same memory is allowed. A plan
    fixes every layout, so a call has only to read the addresses.
    """
    nbytes = {
        index: view.numel * view.dtype.bits // 8
        for index in contract.tensors
        if (view := call.values[index]) is not None and view.contiguous and view.numel
    }
    pairs = [
        (written, other, nbytes[written], nbytes[other])
        for written in contract.overwritten
        for other in nbytes
        if written in nbytes and other != written
    ]
    in_place = [i for i in contract.overwritten if i not in copies and call.values[i] is not None]
    increment_version = torch._C._increment_version

    def run(*args: Any) -> Any:
        addresses = {index: args[index].data_ptr() for index in nbytes}
        for written, other, written_bytes, other_bytes in pairs:
            apart = addresses[other] - addresses[written]
            if -other_bytes < apart < written_bytes and (apart or other_bytes != written_bytes):
                names = contract.names
                raise ArgumentError(
                    f"{contract.name}: {names[written]} is overwritten and overlaps {names[other]}",
                    fix=f"pass {names[other]}.clone()",
                )
        result = launch(*args)
        increment_version([args[index] for index in in_place])
        return result

    return run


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


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(one, other))  # type: ignore[attr-defined]


def _standalone(output: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    if (
        not output.is_contiguous()
        or output.storage_offset()
        or output.is_neg()
        or output.is_conj()
        or any(_shares_memory(output, other) for other in others)
    ):
        return _fresh_copy(output)
    # Autograd would forbid later in-place edits of a view.
    return output.detach() if output._is_view() else output


def _show(output: Any) -> str:
    if isinstance(output, torch.Tensor):
        return repr(Tensor(tuple(output.shape), own_dtype(output.dtype)))
    return type(output).__name__
