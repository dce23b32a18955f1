"""What eager mode and graphs agree on about an operator's gradients."""

from collections.abc import Sequence
from typing import Any

from opforge.contract import Contract
from opforge.contract.backward import Rule
from opforge.errors import Error


def differentiable(contract: Contract, values: Sequence[Any]) -> list[str]:
    """The tensors of this call that can have a gradient."""
    dtypes = {contract.names[i]: values[i].dtype for i in contract.tensors if values[i] is not None}
    return [name for name, dtype in dtypes.items() if dtype.is_floating or "complex" in dtype.name]


def usable_rules(contract: Contract) -> Sequence[Rule]:
    return () if contract.overwritten else contract.rules


def without_rule(contract: Contract, names: Sequence[str]) -> list[str]:
    ruled = {target for rule in usable_rules(contract) for target in rule.targets}
    return [name for name in names if name not in ruled]


def missing_rule(contract: Contract, name: str) -> Error:
    stop = f"pass {name} through mindspore.ops.stop_gradient"
    if contract.overwritten:
        return Error(f"{contract.name} overwrites an argument, so it has no gradient", fix=stop)
    return Error(
        f"{contract.name} has no backward rule for {name}, and MindSpore cannot use its reference",
        fix=f'add @{contract.name}.backward("{name}") to its op.py, or {stop}',
    )
