"""An operator as a JAX user calls it."""

import functools
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax

from opforge.frameworks import arguments
from opforge.frameworks.jax import calls, gradients, primitive
from opforge.frameworks.jax.node import Node, platform_of
from opforge.runtime import registry, scope, selection
from opforge.runtime.policy import Policy


class Binding:
    def __init__(self, operator: registry.Operator, ops: ModuleType) -> None:
        self.contract = operator.checked_contract()
        self._operator, self._ops = operator, ops
        self.function = arguments.function_for(self)

    def run(self, args: list[Any]) -> Any:
        """Gives the outputs, and then the new value of each overwritten argument."""
        contract = self.contract
        node, operands = self._split(args)
        if calls.is_traced(operands):
            results = gradients.differentiable(node, self._ops, operands)
        else:
            results = primitive.launch(node, operands)
        outputs = gradients.sliced(contract, results.outputs, results.lengths)
        returned = (*outputs[: len(contract.returned)], *results.written)
        return returned if len(returned) > 1 else returned[0]

    def which(self, /, *args: Any, **kwargs: Any) -> selection.Choice:
        node, operands = self._split(self.contract.bind(*args, **kwargs))
        leading = self.contract.leading_tensor([*map(operands.get, self.contract.names)])
        if calls.is_traced(leading) or not isinstance(leading, jax.Array):
            device = jax.devices()[0]
        else:
            device = next(iter(leading.devices()))
        return selection.explain(self._operator, node.call_on(platform_of(device)), node.policy)

    def _split(self, args: list[Any]) -> tuple[Node, dict[str, Any]]:
        values, operands = calls.split(self.contract, args)
        policy = scope.current.get().policy
        facts = (repr(values), policy.key, len(registry.additions))
        return _node(_Key(self._operator, facts, values, policy)), operands


@dataclass(frozen=True)
class _Key:
    operator: registry.Operator
    facts: tuple[Any, ...]
    values: list[Any] = field(compare=False)
    policy: Policy = field(compare=False)


@functools.lru_cache(primitive.MAX_NODES)
def _node(key: _Key) -> Node:
    """JAX knows a node by its identity, and compiles again for a new one."""
    return Node(key.operator, key.values, key.policy)
