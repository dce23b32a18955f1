"""Every private name of MindSpore's that opforge uses, each with a slower public fallback.

Nothing else in the package may use one.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import mindspore as ms

from opforge.frameworks.private import PrivateNames

private = PrivateNames(ms)
_EXECUTOR = "mindspore.graph.api:_pynative_executor._executor"

_run = private(f"{_EXECUTOR}.run_op_async", lambda custom, name, inputs: custom(*inputs))
"""What calling a Custom comes to, less four Python frames."""
_precision = private(f"{_EXECUTOR}.set_mixed_precision_type")
_unset = private("mindspore._c_expression:MixedPrecisionType.NOTSET")
requires_grad = private(f"{_EXECUTOR}.requires_grad")
_function = private("mindspore.common._grad_function:_Function")
_jit_context = private("mindspore.graph.jit_context:jit_context")

Function: Any = _function or object
jit_context = _jit_context or (lambda: None)
"""True inside jit(capture_mode="trace")."""
has_own_nodes = bool(requires_grad and _function and _jit_context)
"""Without these, an eager call runs as it would in a graph."""

shape_and_dtype = attrgetter(
    "_shape" if private("Tensor._shape") else "shape",
    "_dtype" if private("Tensor._dtype") else "dtype",
)


def uncast(function: Callable[..., Any], *args: Any) -> Any:
    """Inside a cell that `to_float` has marked, MindSpore casts a custom operator's inputs.

    A script states their dtypes, so that must not happen. If it does, the launch raises.
    """
    if _precision is None or _unset is None:
        return function(*args)
    _precision(_unset, True)
    try:
        return function(*args)
    finally:
        _precision(_unset, False)


run = functools.partial(uncast, _run)
