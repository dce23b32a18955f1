"""The graphs of a function: one for each way in which its optional arguments steer it."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from opforge.models.tracing import bytecode
from opforge.models.tracing.graph import REST, Graph, Node, Unproved, nodes_in
from opforge.models.tracing.program import Program
from opforge.models.tracing.sandbox import Held, Sandbox, follow_child
from opforge.models.tracing.symbols import Symbol, plain

MAX_TESTED_ARGUMENTS = 3


def signature(function: FunctionType) -> inspect.Signature:
    """The real one, whatever the function says of itself."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def trace(program: Program, function: FunctionType, module: Any = None) -> list[Graph]:
    """Trace a method of this module, or a plain function. The program gains the guards."""
    graph, optional = _trace(program, function, module, ())
    if len(optional) > MAX_TESTED_ARGUMENTS:
        raise Unproved("decides what to do by too many optional arguments")
    graphs = [graph]
    for count in range(1, len(optional) + 1):
        for absent in itertools.combinations(optional, count):
            with contextlib.suppress(Unproved):  # Such a call runs the function itself.
                graphs.append(_trace(program, function, module, absent)[0])
    return graphs


def _trace(
    program: Program, function: FunctionType, module: Any, absent: Collection[str]
) -> tuple[Graph, list[str]]:
    """Also gives the arguments that default to None and were compared with it."""
    sandbox, parameters = Sandbox(program), list(signature(function).parameters.values())
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    if module is not None:
        args.append(Held(sandbox, module, "self"))
        if [parameter.name for parameter in parameters[:1]] != ["self"]:
            raise Unproved("is a function whose first parameter is not `self`")
        del parameters[0]
    for parameter in parameters:
        name = parameter.name
        value = None if name in absent else Symbol(sandbox.recorder, Node("input", (), name))
        if re.match(r"_(v?\d|fused$)|(getattr|super)$", name):
            raise Unproved(f"has a parameter {name}, a name that the generated code needs")
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise Unproved(f"takes *{name}")
        if parameter.kind is parameter.VAR_KEYWORD:
            if not bytecode.only_passes_on(function.__code__, name):
                raise Unproved(f"looks into its **{name}")
            kwargs[REST] = value
        elif parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = value
        else:
            args.append(value)
    with following():
        result = plain(sandbox.function(function, outermost=True)(*args, **kwargs))

    used = {*nodes_in(result), *(each for n in sandbox.recorder.nodes for each in n.operands)}
    nodes = [node for node in sandbox.recorder.nodes if node in used or not _is_item(node)]
    unknown = [node for node in nodes if node.op == "module"]
    if unknown and (sandbox.tested_anything or any(n.op != "input" for n in sandbox.tested)):
        raise Unproved("decides what to do by whether a result is None")
    tested = {node.target for node in sandbox.tested if node.op == "input"}
    steering = [
        parameter
        for parameter in parameters
        if sandbox.tested_anything or parameter.name in tested or parameter.name in absent
    ]
    conditions = [f"{p.name} is {'' if p.name in absent else 'not '}None" for p in steering]
    return Graph(nodes, result, conditions), [p.name for p in steering if p.default is None]


def _is_item(node: Node) -> bool:
    return node.op == "getitem" and node.given[0].op == "unpack"


def look_inside(program: Program, call: Node) -> Any:
    """What a call of a child module gives, in terms of its one argument.

    The nodes are for matching only. The program gains the guards under which the child can be
    bypassed.
    """
    if len(call.given) != 1 or call.keywords or not isinstance(call.given[0], Node):
        raise Unproved("has several arguments")
    with following():
        result, nodes = follow_child(program, call)
    if any(node.mutates or node.op == "other" for node in nodes):
        raise Unproved("does more than compute its result")
    return result


@contextlib.contextmanager
def following() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unproved(f"cannot be followed ({type(error).__name__}: {error})") from None
