"""A project's operators as a MindSpore user calls them."""

import itertools
import math
import sys
import threading
import traceback
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from mindspore.ops import PrimitiveWithInfer

from opforge.contract import Contract, DType
from opforge.contract.signature import NO_DEFAULT, Parameter, unused_prefix
from opforge.frameworks.mindspore import compat
from opforge.frameworks.mindspore.calls import eager_values, graph_values
from opforge.frameworks.mindspore.eager import Eager
from opforge.frameworks.mindspore.graph import Node
from opforge.frameworks.mindspore.source import add_function
from opforge.runtime import scope
from opforge.runtime.registry import Operator

_serial = itertools.count()
_FUNCTION = """
import mindspore as _opforge_mindspore
from mindspore.ops import assign as {own}assign
from {module} import {call}

def {name}({parameters}):
    {body}
"""


def new_module() -> ModuleType:
    """The compiler keeps only a module's name, imports that, and looks in its dictionary."""
    module = ModuleType(f"_opforge_mindspore_{next(_serial)}")
    sys.modules[module.__name__] = module
    return module


class Binding(PrimitiveWithInfer):  # type: ignore[misc]
    """Python calls it. MindSpore's compiler instead asks it for a function to put in its place.

    Either way it gives a tuple: the outputs, then for each overwritten argument the contents
    that are still to be assigned to it, or None.
    """

    def __init__(self, operator: Operator, ops: ModuleType) -> None:
        super().__init__(f"opforge_{operator.package}_{operator.name}")
        self.set_const_prim(True)
        self.add_prim_attr("constexpr_prim", True)
        self.add_prim_attr("forbid_reuse_result", True)  # The policy may have changed.
        self._operator, self._ops = operator, ops
        eager = Eager(operator, ops)
        self._contract = contract = eager.contract
        self._run = eager.compiled.run
        own = unused_prefix((contract.name, *contract.names))
        call = f"{own}call_{next(_serial)}"
        setattr(ops, call, self)
        source = _FUNCTION.format(
            module=ops.__name__,
            call=call,
            own=own,
            name=contract.name,
            parameters=contract.declaration(_declaration),
            body="\n    ".join(_body(contract, own, call)),
        )
        self.function = add_function(ops, contract.name, source)
        self.function.__doc__, self.function._opforge_binding = contract.function.__doc__, eager

    def __call__(self, *args: Any) -> Any:
        if not compat.jit_context():
            return self._run(*args)
        # jit(capture_mode="trace") records what runs, and needs an operator with a gradient.
        return compat.uncast(self._node(eager_values(self._contract, args)), *args)

    def __infer__(self, *abstracts: Mapping[str, Any]) -> dict[str, Any]:
        function = self._node(graph_values(self._contract, abstracts))
        return {"dtype": None, "shape": None, "value": None, "fn": (function,)}

    def _node(self, values: list[Any]) -> Any:
        return Node(self._operator, self._ops, values, _compiling_scope().policy).function()


def _body(contract: Contract, own: str, call: str) -> list[str]:
    """Writes are explicit here: the compiler orders side effects before it asks Binding."""
    returned = [f"{own}out{index}" for index in range(len(contract.returned))]
    overwritten = [contract.names[index] for index in contract.overwritten]
    results = [*returned, *(f"{own}new_{name}" for name in overwritten)]
    body = [f"{', '.join(results)}, = {call}({', '.join(contract.names)})"]
    for name, new in zip(overwritten, results[len(returned) :], strict=True):
        body += [f"if {new} is not None:", f"    {own}assign({name}, {new})"]
    return [*body, f"return {', '.join(returned) or None}"]


def _declaration(parameter: Parameter) -> str:
    """The compiler reads defaults from the source, so they are written out there."""
    if parameter.default is NO_DEFAULT:
        return parameter.name
    default = None if parameter.drawn else parameter.plain(parameter.default)
    return f"{parameter.name}={_literal(default)}"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    if isinstance(value, float) and not math.isfinite(value):  # `float` may name a parameter.
        return {math.inf: "1e999", -math.inf: "-1e999"}.get(value, "1e999 * 0")
    if isinstance(value, DType):
        return f"_opforge_mindspore.{'bool_' if value.name == 'bool' else value}"
    return repr(value)


def _compiling_scope() -> scope.Scope:
    """MindSpore compiles branches on threads of its own, while the user's thread waits in it."""
    if isinstance(threading.current_thread(), threading._DummyThread):
        frames = sys._current_frames()
        for thread, entered in list(scope.by_thread.items()):
            stack = traceback.walk_stack(frames[thread]) if thread in frames else ()
            if any(frame.f_globals.get("__name__") == "mindspore.graph.api" for frame, _ in stack):
                return entered
    return scope.current.get()
