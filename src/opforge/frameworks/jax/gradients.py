"""Gives JAX an operator's backward rules."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from opforge.contract import Contract, DType
from opforge.contract.gradients import Backward
from opforge.errors import ArgumentError, Error
from opforge.frameworks.jax.node import Node, Results
from opforge.frameworks.jax.primitive import launch
from opforge.frameworks.numpy.dtypes import numpy_dtype
from opforge.runtime import scope


def differentiable(node: Node, ops: ModuleType, operands: dict[str, Any]) -> Results:
    """As `launch`. No gradient flows through the new value of an overwritten argument."""
    # Outside jit, shard_map cannot take a function whose rule is told which gradients are needed.
    call = _compiled_call if jax.sharding.get_abstract_mesh().manual_axes else _call
    results: Results = call(node, _RuleOperators(ops), operands)
    return results._replace(written=jax.lax.stop_gradient(results.written))


def sliced(contract: Contract, outputs: list[Any], lengths: dict[str, Any]) -> list[Any]:
    """The outputs, or their gradients, with the bounded ones at their real lengths."""
    try:
        known = {name: int(length[0]) for name, length in lengths.items()}
    except jax.errors.ConcretizationTypeError:
        raise ArgumentError(
            f"{contract.name}: the size of {contract.bounded[0]} depends on the data, "
            "and JAX needs fixed sizes under jit and vmap",
            fix="call it outside them",
        ) from None
    pairs = zip(contract.outputs, outputs, strict=False)
    return [out[: known[name]] if name in known and out is not None else out for name, out in pairs]


@dataclass(frozen=True)
class _RuleOperators:
    """A rule is written for arrays that can change, and would not notice that JAX's do not."""

    _ops: ModuleType

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._ops, name)
        if function._opforge_binding.contract.overwritten:
            raise Error(f"under JAX, a backward rule cannot call {name}, which works in place")
        return function


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(node: Node, ops: _RuleOperators, operands: dict[str, Any]) -> Results:
    return launch(node, operands)


def _forward(node: Node, ops: _RuleOperators, primals: dict[str, Any]) -> tuple[Results, Any]:
    contract = node.contract
    operands = jax.tree.map(lambda primal: primal.value, primals)
    needs = {
        name: None  # As keys, the names are no part of the computation.
        for name, primal in primals.items()
        if any(_is_wanted(leaf) for leaf in jax.tree.leaves(primal))
    }
    results = _call(node, ops, operands)
    arrays = operands | dict(zip(contract.outputs, results.outputs, strict=True))
    kept = {name: arrays[name] for name in Backward(contract, needs, False).kept if name in arrays}
    return results, (needs, kept, results.lengths)


def _is_wanted(primal: Any) -> bool:
    return bool(primal.perturbed and jnp.issubdtype(jax.typeof(primal.value).dtype, jnp.inexact))


def _backward(node: Node, ops: _RuleOperators, residuals: Any, cotangents: Results) -> Any:
    contract, (needs, kept, lengths) = node.contract, residuals
    gradients: dict[str, Any] = dict.fromkeys(node.operand_names)
    reached = [
        name
        for name, cotangent in zip(contract.outputs, cotangents.outputs, strict=True)
        if cotangent is not None and not isinstance(cotangent, SymbolicZero)
    ]
    if not reached:
        return (gradients,)
    backward = Backward(contract, needs, by_reference=False)
    _require_rules(contract, backward.unruled, reached)
    grads = sliced(contract, jax.tree.map(_as_array, cotangents.outputs), lengths)
    outputs = sliced(contract, [kept.get(name) for name in contract.outputs], lengths)
    fixed = dict(zip(contract.names, map(_jax_value, node.values), strict=True))
    available = fixed | kept | dict(zip(contract.outputs, outputs, strict=True))
    try:
        with scope.following(node.policy):
            found = backward.run(ops, available, grads)
    except AttributeError as error:
        if not isinstance(error.obj, jax.Array):
            raise
        raise Error(
            f"a backward rule of {contract.name} uses .{error.name}, which JAX's arrays lack",
            fix="write it with operators, arithmetic, reshape, swapaxes and sum",
        ) from error
    for name in needs:
        gradient, argument = found[name], node.values[contract.names.index(name)]
        if isinstance(argument, list) and gradient is not None and len(gradient) != len(argument):
            raise Error(
                f"a backward rule of {contract.name} must give a gradient for each of {name}"
            )
        gradients[name] = _as_gradient(gradient, argument)
    return (gradients,)


def _as_gradient(found: Any, argument: Any) -> Any:
    if found is None:
        return None
    if isinstance(argument, list):
        return [_as_gradient(*pair) for pair in zip(found, argument, strict=True)]
    return found.astype(jax.dtypes.canonicalize_dtype(numpy_dtype(argument.dtype)))


def _as_array(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    floating = cotangent.dtype != jax.dtypes.float0
    return jnp.zeros(cotangent.shape, cotangent.dtype if floating else int)


def _jax_value(value: Any) -> Any:
    return numpy_dtype(value) if isinstance(value, DType) else value


def _require_rules(contract: Contract, unruled: list[str], reached: Collection[str]) -> None:
    for name in reached:
        if name not in contract.returned:
            raise Error(f"{contract.name} has no second derivative, since its rules use {name}")
    for name in unruled:
        stop = f"pass {name} through jax.lax.stop_gradient"
        index = contract.names.index(name)
        if index in contract.overwritten or index not in contract.holders:
            what = "overwritten" if index in contract.overwritten else "a number"
            raise Error(f"{contract.name}: {name} is {what}, so it has no gradient", fix=stop)
        raise Error(
            f"{contract.name} has no backward rule for {name}, and JAX cannot use its reference",
            fix=f'add @{contract.name}.backward("{name}") to its op.py, or {stop}',
        )


_call.defvjp(_forward, _backward, symbolic_zeros=True)
_compiled_call = jax.jit(_call, static_argnums=(0, 1))
