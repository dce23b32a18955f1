"""Checks a call's arguments, and splits them into what is fixed and what a computation is given."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opforge.contract import Contract, DType, Tensor, dtypes
from opforge.contract.signature import SEED_SHAPE, Kind, Parameter
from opforge.errors import ArgumentError
from opforge.frameworks import arguments
from opforge.frameworks.arguments import Variable, WrongType
from opforge.frameworks.numpy.dtypes import own_dtype, own_value

_ARRAYS = (jax.Array, np.ndarray)
_NUMBERS = {Kind.INT: jnp.integer, Kind.FLOAT: jnp.floating, Kind.BOOL: jnp.bool_}
_WIDER = {
    dtypes.int32: dtypes.int64,
    dtypes.float32: dtypes.float64,
    dtypes.complex64: dtypes.complex128,
}


def is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def split(contract: Contract, args: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The values that the contract sees, and the operands by name."""
    args = [
        _seed(contract, parameter, arg) if parameter.seed else own_value(parameter, arg)
        for parameter, arg in zip(contract.parameters, args, strict=True)
    ]
    values = arguments.checked(contract, arguments.described(args, _ARRAYS, _describe), _plain)
    operands, traced = {}, is_traced(args)
    for index, (parameter, arg) in enumerate(zip(contract.parameters, args, strict=True)):
        if arg is None:
            continue
        if parameter.holds_tensors:
            operands[parameter.name] = list(arg) if index in contract.lists else arg
        elif type(values[index]) is Variable:
            operands[parameter.name] = arg
        elif not traced and _may_change(parameter, arg):
            operands[parameter.name] = _bits(parameter.kind, values[index])
            values[index] = Variable(parameter.kind)
    return _widened(contract, values), _varying_alike(operands) if traced else operands


def _may_change(parameter: Parameter, value: Any) -> bool:
    return parameter.launch_only and parameter.kind in _NUMBERS and not parameter.is_default(value)


def _varying_alike(operands: dict[str, Any]) -> dict[str, Any]:
    """Under shard_map, this is what sums the gradient of a weight that the devices share."""

    def varying(array: Any) -> frozenset[Any]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    def cast(array: Any) -> Any:
        lacking = tuple(sorted(axes - varying(array), key=str))
        return jax.lax.pcast(array, lacking, to="varying") if lacking else array

    axes = frozenset[Any]().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands) if axes else operands


def _describe(array: Any) -> Tensor:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return Tensor(array.shape, own_dtype(dtype))


def _plain(parameter: Parameter, value: Any) -> Any:
    if type(value) is not Tensor or parameter.kind not in _NUMBERS or value.shape:
        return arguments.plain(parameter, value)
    if not parameter.launch_only:
        raise WrongType(
            f"{parameter.name} must be a Python {parameter.type_name}, not an array; "
            "under jit, name it in static_argnames"
        )
    kinds = (Kind.INT, Kind.FLOAT) if parameter.kind is Kind.FLOAT else (parameter.kind,)
    if not any(jnp.issubdtype(np.dtype(value.dtype.name), _NUMBERS[kind]) for kind in kinds):
        raise WrongType(f"{parameter.name} must be {parameter.type_name}, not {value.dtype}")
    return Variable(parameter.kind)


def _bits(kind: Kind, number: float) -> Any:
    """As two halves, since JAX would round a 64-bit number."""
    return np.array([number], np.float64 if kind is Kind.FLOAT else np.int64).view(np.uint32)


def _seed(contract: Contract, parameter: Parameter, given: Any) -> Any:
    if given is None:
        raise ArgumentError(
            f"{contract.name}: JAX has no global generator to draw {parameter.name} from",
            fix=f"pass a key, such as {parameter.name}=jax.random.key(0)",
        )
    if isinstance(given, jax.Array) and (
        jnp.issubdtype(given.dtype, jax.dtypes.prng_key) or given.dtype == jnp.uint32
    ):
        return jax.random.bits(given, SEED_SHAPE, jnp.uint32).view(jnp.int32)
    return given


def _widened(contract: Contract, values: list[Any]) -> list[Any]:
    """Unless 64-bit types are enabled, a 32-bit array stands in where only they are allowed."""
    if jax.enable_x64.value:
        return values
    for index in contract.holders:
        allowed = contract.parameters[index].dtypes or contract.dtypes

        def widen(tensor: Tensor, allowed: Sequence[DType] = allowed) -> Tensor:
            fits = tensor.dtype not in allowed and _WIDER.get(tensor.dtype) in allowed
            return tensor.like(dtype=_WIDER[tensor.dtype]) if fits else tensor

        values = contract.map_tensors(widen, values, [index])
    return values
