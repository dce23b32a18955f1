"""Which kernels may take a call. Only native ones can, since the others are written for PyTorch."""

from collections.abc import Sequence
from typing import Any

from opforge.contract import Tensor
from opforge.frameworks.mindspore.calls import host_device, make_call
from opforge.runtime import selection
from opforge.runtime.implementations import Native
from opforge.runtime.policy import Policy, matches
from opforge.runtime.registry import Operator


def choose(
    operator: Operator, values: Sequence[Any], policy: Policy
) -> tuple[Native, tuple[Tensor, ...]]:
    """Run the contract and the selection. Gives the kernel and the outputs."""
    outputs = operator.folder.contract.infer(values)
    implementation, _ = selection.select(operator, make_call(values, outputs), policy)
    assert isinstance(implementation, Native)
    return implementation, outputs


def candidates(operator: Operator, values: Sequence[Any], policy: Policy) -> list[Native]:
    """For a call whose sizes are still open: what selection would ask, in its order."""
    order, device = policy.order(operator.folder), host_device()
    found = [
        each
        for wanted in (order[:1] if policy.strict else order)
        for each in operator.implementations()
        if isinstance(each, Native)
        and matches(each, wanted)
        and not (each.why_not_on(device) or policy.why_barred(each))
        and not isinstance(each.kernel_for(device.arch, values), str)
    ]
    if not found:
        selection.select(operator, make_call(values, ()), policy)  # Raises, with every reason.
    return list(dict.fromkeys(found))
