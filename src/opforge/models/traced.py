"""Proofs by tracing: of a whole forward, or of the plain functions that it calls."""

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FunctionType
from typing import Any

from opforge.models import hub
from opforge.models.patterns import Fusion, Search
from opforge.models.plans import Flag, Proof
from opforge.models.projections import calls, source
from opforge.models.projections.layers import is_projection
from opforge.models.rewrite import place_fusions, rewrite
from opforge.models.tracing import bytecode, origins
from opforge.models.tracing.graph import Node, Unproved
from opforge.models.tracing.program import Program
from opforge.models.tracing.trace import look_inside, trace

_NO_MATCH = "computes nothing that the library has an operator for"
_UNUSED = "its code has not called the function that was replaced"
_numbers = itertools.count()


class Skipped(Unproved):
    """It matches, but the user asked for that operator not to be used."""


def refuse_skipped(operators: Collection[str], skip: Collection[str]) -> None:
    for name in sorted(set(operators).intersection(skip)):
        raise Skipped(f"skip names {name}")


def prove_function(
    program: Program, function: FunctionType, module: Any, skip: Collection[str], declined: Flag
) -> Proof:
    """For a method of the module, or for a plain function if that is None."""
    graphs = trace(program, function, module)
    doubts: list[Unproved] = []
    children: dict[Node, tuple[Any, dict[str, bool]]] = {}

    def inside(call: Node) -> Any:
        if call not in children:
            with program.trial() as guards:
                try:
                    children[call] = look_inside(program, call), guards
                except Unproved as reason:
                    children[call] = None, guards
                    doubts.append(Unproved(f"calls {_child_name(call)}, which {reason}"))
        return children[call][0]

    def wanted(fusion: Fusion) -> bool:
        try:
            refuse_skipped(fusion.operators, skip)
        except Skipped as reason:
            doubts.insert(0, reason)
            return False
        return True

    lora = calls.LORA not in skip
    placed = [place_fusions(graph, Search(graph.nodes, inside, lora), wanted) for graph in graphs]
    fusions = [each for group in placed for each in group]
    bypassed = [call for each in fusions for call in each.replaced if call in children]
    # Without a fusion, what stood in the way is guarded, so that its removal is noticed.
    for call in bypassed if fusions else children:
        program.guards |= children[call][1]
    if not fusions:
        raise doubts[0] if doubts else Unproved(_NO_MATCH)
    if module is not None:
        hub.require_no_other_kernel(program, module, None)
    pairs = list(zip(graphs, placed, strict=True))
    forward = rewrite(program, function, pairs, declined.set, lora)
    operators = tuple(dict.fromkeys(each.fusion.operators[0] for each in reversed(fusions)))
    absorbed = tuple(map(_child_name, bypassed))
    linear = (node for graph in graphs for node in graph.nodes if calls.argument_of(node))
    projections = tuple(dict.fromkeys(map(_child_name, linear)))
    return Proof(forward, operators, declined, absorbed=absorbed, projections=projections)


def _child_name(call: Node) -> str:
    return re.sub(r"\._modules\['(\w+)'\]", r".\1", call.target).removeprefix("self.")


def prove_forward(program: Program, module: Any, skip: Collection[str]) -> Proof:
    forward = type(module).forward
    proof = prove_function(program, origins.undecorated(forward), module, skip, Flag())
    return dataclasses.replace(proof, forward=origins.redecorated(forward, proof.forward))


def prove_callees(program: Program, module: Any, skip: Collection[str]) -> Proof:
    """The forward's own code, in which a call of its rotary function, say, goes to another."""
    forward = type(module).forward
    core, declined, used = origins.undecorated(forward), Flag(), Flag()
    proofs: dict[str, Proof] = {}
    doubts: list[Unproved] = []
    obstacles: dict[str, bool] = {}
    for name in bytecode.called_globals(core.__code__):
        value = core.__globals__.get(name)
        function: Any = origins.swappable_function(value) or value
        if not isinstance(function, FunctionType) or origins.comes_from(function, "torch"):
            continue
        try:
            with program.trial() as guards:
                program.pin(*program.global_of(core, name))
                if function is not value:
                    hub.require_no_other_kernel(program, module, value)
                proofs[name] = prove_function(program, function, None, skip, declined)
            program.guards |= guards
        except Unproved as reason:
            if isinstance(reason, Skipped):
                doubts.append(reason)
            elif "rot" in name or "rope" in name:  # The name decides only what is reported.
                doubts.append(Unproved(f"calls {name}, which {reason}"))
                obstacles |= guards
    if not proofs:
        program.guards |= obstacles
        raise doubts[0] if doubts else Unproved()
    program.pin(f"{program.name(core)}.__code__", core.__code__)
    callees = {name: _noting(used, each.forward) for name, each in proofs.items()}
    callees[source.FACTORY] = functools.partial(calls.Siblings, calls.LORA not in skip)
    linear = frozenset(name for name, child in module.named_children() if is_projection(child))
    code, projections = source.with_siblings(core, linear) or (core.__code__, ())
    twin = origins.redecorated(forward, _redirected(core, code, callees))
    operators = tuple(dict.fromkeys(name for each in proofs.values() for name in each.operators))
    return Proof(twin, operators, declined, used, _UNUSED, projections=projections)


def _redirected(function: FunctionType, code: CodeType, callees: dict[str, Any]) -> FunctionType:
    """A copy with this code and these callees. They are globals under new names, while it lives.

    A copy of the globals would not do, since any of the others may change during a call.
    """
    scope = function.__globals__
    twin = origins.copy_of(function, function.__closure__)
    names = {name: f"_opforge_{name}_{next(_numbers)}" for name in callees}
    twin.__code__ = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
    for name, callee in callees.items():
        scope[names[name]] = callee
        weakref.finalize(twin, scope.pop, names[name], None)
    return twin


def _noting(flag: Flag, function: Callable[..., Any]) -> Callable[..., Any]:
    note = flag.set

    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return function(*args, **kwargs)

    return noted
