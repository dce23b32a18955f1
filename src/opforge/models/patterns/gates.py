"""An activation of one tensor times another: SwiGLU and GeGLU."""

import math
from typing import Any

from opforge.models.patterns.fusion import (
    Fusion,
    Search,
    either_order,
    fits,
    is_number,
    is_row_major,
)
from opforge.models.projections import calls, inputs
from opforge.models.tracing.graph import Node


def match_gate(node: Node, search: Search) -> Fusion | None:
    for activated, up in either_order(node, "mul"):
        if isinstance(up, Node) and (found := find_activation(activated, search)):
            gate, kind = found
            operator = "swiglu" if kind == "silu" else "geglu"
            return Fusion((operator,), (node,), gated, (gate, up, kind))
    return None


def match_gate_and_projection(node: Node, search: Search) -> Fusion | None:
    match node:
        case Node("module", [_, Node("mul") as product]) if not node.keywords:
            if gate := match_gate(product, search):
                given = (_module(node), *gate.inputs, search.lora)
                return Fusion(gate.operators, (node,), projected, given)
    return None


def match_mlp(node: Node, search: Search) -> Fusion | None:
    """The same, where the gate and what it multiplies are two layers' results for one input."""
    if (rest := match_gate_and_projection(node, search)) is None:
        return None
    down, gate, up, kind, lora = rest.inputs
    x = calls.argument_of(gate)
    if x is None or calls.argument_of(up) is not x or gate is up:
        return None
    given = (x, _module(gate), _module(up), down, kind, lora)
    return Fusion(rest.operators, (node,), calls.mlp, given, otherwise=rest)


def _module(call: Node) -> Node:
    return Node("state", (), call.target)


def find_activation(node: Any, search: Search) -> tuple[Node, str] | None:
    """What is activated, and by "silu" or which approximation of GELU."""
    match node:
        case Node("module", [child, x]) if next(child.parameters(), None) is None:
            found = find_activation(search.inside(node), search)
            return found if found and found[0] is x else None
        case Node("silu", [x]):
            return x, "silu"
        case Node("gelu", [x, "none" | "tanh" as kind]):
            return x, kind
    for x, factor in either_order(node, "mul"):
        match factor:
            case Node("sigmoid", [same]) if same is x:
                return x, "silu"
        if (x := _times(x, 0.5)) is not None and _is_one_plus_tanh(factor, x):
            return x, "tanh"
    return None


def _times(node: Any, constant: float) -> Any:
    for x, factor in either_order(node, "mul"):
        if is_number(factor) and math.isclose(factor, constant, rel_tol=1e-9):
            return x
    return None


def _is_one_plus_tanh(node: Any, x: Node) -> bool:
    """1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))"""
    for one, curve in either_order(node, "add"):
        match one, curve:
            case 1, Node("tanh", [inner]):
                for same, cubic in either_order(_times(inner, math.sqrt(2 / math.pi)), "add"):
                    match _times(cubic, 0.044715):
                        case Node("pow", [base, 3]) if base is x and same is x:
                            return True
    return False


def _takes(gate: Any, up: Any) -> bool:
    if not (fits(gate) and fits(up) and gate.dtype is up.dtype and gate.shape == up.shape):
        return False
    return is_row_major(gate) and is_row_major(up)


def gated(gate: Any, up: Any, kind: str) -> Any:
    return inputs.gate(gate, up, kind) if _takes(gate, up) else None


def projected(projection: Any, gate: Any, up: Any, kind: str, lora: bool) -> Any:
    return calls.after_gate(projection, gate, up, kind, lora) if _takes(gate, up) else None
