"""What eager mode and graphs agree on about an operator's gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

from opforge.contract import Contract
from opforge.contract.gradients import Backward
from opforge.errors import Error


def differentiable(contract: Contract, values: Sequence[Any]) -> list[str]:
    """The tensors of this call that can have a gradient."""
    dtypes = {contract.names[i]: values[i].dtype for i in contract.tensors if values[i] is not None}
    return [name for name, dtype in dtypes.items() if dtype.is_floating or "complex" in dtype.name]


def backward(contract: Contract, needs: Iterable[str]) -> Backward:
    """An operator that overwrites has no gradient here, since its old values are not kept."""
    made = Backward(contract, [*needs], by_reference=False)
    if contract.overwritten:
        made.rules, made.unruled, made.kept = [], sorted(made.needs), {}
    return made


def missing_rule(contract: Contract, name: str) -> Error:
    stop = f"pass {name} through mindspore.ops.stop_gradient"
    if contract.overwritten:
        return Error(f"{contract.name} overwrites an argument, so it has no gradient", fix=stop)
    return Error(
        f"{contract.name} has no backward rule for {name}, and MindSpore cannot use its reference",
        fix=f'add @{contract.name}.backward("{name}") to its op.py, or {stop}',
    )
