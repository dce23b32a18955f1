"""The one JAX primitive. Only its lowering knows the device, so kernels are chosen there."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from opforge.frameworks.jax.calls import is_traced
from opforge.frameworks.jax.node import PLATFORMS, Node, Results, platform_of, require_platform
from opforge.frameworks.numpy.dtypes import numpy_dtype
from opforge.runtime import scope

MAX_NODES = 1024

_primitive = Primitive("opforge")
_primitive.multiple_results = True


def launch(node: Node, operands: dict[str, Any]) -> Results:
    return node.unflatten(_primitive.bind(*node.flatten(operands), node=node))


def _abstract(*operands: Any, node: Node) -> list[Any]:
    """Like any result of JAX's, these have 32 bits unless 64-bit types are enabled."""
    like = operands[0]
    return [
        like.update(
            shape=each.shape,
            dtype=jax.dtypes.canonicalize_dtype(numpy_dtype(each.dtype)),
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P()),
        )
        for each in node.results
    ]


def _eager(*operands: Any, node: Node) -> Any:
    with jax.disable_jit(False):
        results = _compiled(node)(*operands)
    if (current := scope.current.get()).traces:
        current.record(node.records[platform_of(next(iter(results[0].devices())))])
    return results


@functools.lru_cache(MAX_NODES)
def _compiled(node: Node) -> Any:
    def call(*operands: Any) -> Any:
        if not is_traced(operands):  # jax_debug_nans has found one, and asks where it came from.
            raise FloatingPointError(f"invalid value encountered in {node}")
        return _primitive.bind(*operands, node=node)

    call.__name__ = node.operator.name
    return jax.jit(call)


def _batched(operands: Sequence[Any], axes: Sequence[int | None], *, node: Node) -> Any:
    """One call for each slice: a contract says nothing of which axes are independent."""
    mapped = {
        place: jax.numpy.moveaxis(operands[place], axis, 0)
        for place, axis in enumerate(axes)
        if axis is not None
    }

    def call(slices: dict[int, Any]) -> Any:
        return _primitive.bind(*[slices.get(*each) for each in enumerate(operands)], node=node)

    return jax.lax.map(call, mapped), [0] * len(node.results)


def _lower(platform: str, context: Any, *operands: Any, node: Node) -> Any:
    def call(*operands: Any) -> list[Any]:
        pairs = zip(node.custom_call(platform, *operands), context.avals_out, strict=True)
        return [result.astype(wanted.dtype) for result, wanted in pairs]

    with jax.enable_x64(True):
        return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def _lower_elsewhere(context: Any, *operands: Any, node: Node) -> Any:
    for platform in context.module_context.platforms:
        require_platform(platform)


_primitive.def_abstract_eval(_abstract)
_primitive.def_impl(_eager)
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lower_elsewhere)
for _platform in PLATFORMS:
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), _platform)
