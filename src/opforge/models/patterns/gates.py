"""An activation of one tensor times another: SwiGLU and GeGLU."""

import functools
import math
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from opforge import ops
from opforge.models.linear import is_plain_linear
from opforge.models.patterns.fusion import (
    Fusion,
    Search,
    either_order,
    fits,
    is_number,
    is_row_major,
)
from opforge.models.tracing.graph import Node
from opforge.runtime import scope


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
                projection = Node("state", (), node.target)
                return Fusion(gate.operators, (node,), projected, (projection, *gate.inputs))
    return None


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


def _run(gate: torch.Tensor, up: torch.Tensor, kind: str) -> Any:
    return ops.swiglu(gate, up) if kind == "silu" else ops.geglu(gate, up, kind)


def gated(gate: Any, up: Any, kind: str) -> Any:
    return _run(gate, up, kind) if _takes(gate, up) else None


def projected(projection: Any, gate: Any, up: Any, kind: str) -> Any:
    if not _takes(gate, up):
        return None
    if not (gate.requires_grad and _worth_recomputing(projection)):
        return projection(_run(gate, up, kind))
    # The backward pass runs the gate again, and stops short of the product. By then the module may
    # hold other weights, as after functional_call, so these go in as arguments.
    again = functools.partial(_gate_and_product, scope.current.get(), kind)
    weight, bias = projection.weight, projection.bias
    return checkpoint(again, gate, up, weight, bias, use_reentrant=False, preserve_rng_state=False)


def _gate_and_product(forward: scope.Scope, kind: str, gate: Any, up: Any, *weights: Any) -> Any:
    with scope.resumed(forward):  # A GPU's backward pass has a thread of its own.
        return torch.nn.functional.linear(_run(gate, up, kind), *weights)


def _worth_recomputing(projection: Any) -> bool:
    """Whether it would keep the gate's output, a fifth of a layer's activations."""
    return (
        not torch.compiler.is_compiling()
        and is_plain_linear(projection)
        and type(projection.weight) is torch.nn.Parameter
        and projection.weight.requires_grad
        and not torch._C._are_functorch_transforms_active()
        and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    )
