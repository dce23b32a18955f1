"""Has the engine plan a call, for a kernel or for a Python function that is given its outputs."""

from collections.abc import Callable
from typing import Any

from opforge.contract import Contract, Tensor
from opforge.contract.dtypes import BY_NAME, int64, uint8
from opforge.errors import ArgumentError, Error, KernelError
from opforge.runtime import _caller
from opforge.runtime.adapter import Call, Planned, View, dense_strides, fresh
from opforge.runtime.kernel import parameter_kinds

_VIEWS = _caller.host(
    View,
    lambda view: (view.alignment, view.shape, view.strides, view.dtype, 0, 0),
    {dtype: dtype for dtype in BY_NAME.values()},
    None,
)
"""To the engine, descriptions of tensors are one more framework's tensors."""


def make_plan(
    contract: Contract,
    impl: str,
    worker: int | Callable[..., None],
    strided: bool,
    taken: int,
    call: Call,
) -> Planned | str:
    """Gives the reason if the call is declined.

    worker: the address of an OpforgeKernel, or the function.
    taken: how many of the contract's parameters it has.
    """
    if call.private_layout:
        return f"reads memory by its strides, and {call.private_layout}"
    outputs = [output and fresh(output, output.strides) for output in call.outputs]
    outputs += [fresh(Tensor((1,), int64)) for _ in contract.bounded]
    device = call.device
    plan = _caller.plan(
        _VIEWS,
        contract.name,
        impl,
        worker,
        strided,
        parameter_kinds(contract)[:taken],
        [name.encode() for name in contract.names],
        [contract.outputs.index(name) for name in contract.bounded],
        (*contract.planned(call.values)[:taken], *outputs),
        (device.platform.dlpack_device if device.platform else 0, device.number, device.threads()),
        _error,
    )
    if isinstance(plan, str):
        return plan or "declined without a reason"

    workspace_bytes, layouts = plan.needs()
    allocated: list[View] = [*filter(None, outputs)]
    left, copies = iter(layouts), []

    def as_seen(view: View) -> Any:
        if (strides := next(left)) is not None:
            permuted = strides != dense_strides(view.shape)
            copies.append(view := fresh(view, strides if permuted else None))
        return view

    values = call.values
    if any(strides is not None for strides in layouts):
        values = contract.map_tensors(as_seen, values)
        for view in allocated:
            as_seen(view)
    if workspace_bytes:
        allocated.append(fresh(Tensor((workspace_bytes,), uint8)))
    return Planned(plan, values, allocated, copies)


def _error(callers_fault: bool, text: str, fix: str) -> Error:
    return (ArgumentError if callers_fault else KernelError)(text, fix=fix)
