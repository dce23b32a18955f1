"""Every private name of MindSpore's that opforge uses, each with a slower public way round.

Nothing else in the package may use one.
"""

from operator import attrgetter
from typing import Any

import mindspore as ms

from opforge.frameworks.private import PrivateNames

private = PrivateNames(ms)
_EXECUTOR = "mindspore.graph.api:_pynative_executor._executor"

run = private(f"{_EXECUTOR}.run_op_async", lambda custom, name, inputs: custom(*inputs))
"""What calling a Custom comes to, less four Python frames."""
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
