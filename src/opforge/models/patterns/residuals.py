"""An RMS norm of the residual stream, whose backward kernel also adds the stream's own gradient."""

from typing import Any

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.torch import compat, nodes
from opforge.models.patterns import norms
from opforge.models.patterns.fusion import Fusion, Search
from opforge.models.projections import inputs
from opforge.models.projections.layers import dtype_for, is_plain
from opforge.models.tracing.graph import Node
from opforge.runtime import scope


def match_norm_of_residual(node: Node, search: Search) -> Fusion | None:
    """norm(x), where the only other use of x is in the sum that a later add_rms_norm makes."""
    match node:
        case Node("module", [_, Node() as x]) if not any(each.mutates for each in search.nodes):
            users = [each for each in search.nodes if x in each.operands]
        case _:
            return None
    if len(users) != 2 or users[0] is not node:
        return None
    later = (each for each in search.nodes if users[1] in each.operands)
    total = next(filter(None, (norms.match_sum_and_norm(each, search) for each in later)), None)
    if total is None or (norm := norms.find_child_rms_norm(node, search)) is None:
        return None
    module = Node("state", (), node.target)
    given = (module, x, norm.weight, norm.eps, norm.offset, norm.round_first)
    return Fusion(total.operators, (node,), norm_of_residual, given, passed_on=(x,))


def norm_of_residual(module: Any, x: Any, weight: Any, *settings: Any) -> tuple[Any, Any]:
    """module(x), and x."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and _takes(x, weight)):
        return module(x), x
    with compat.without_autocast(x):
        out, same = _Norm.apply(x, weight, settings)
    inputs.note_rms_norm(out, x, weight, *settings)
    return out, same


def _takes(x: Any, weight: Any) -> bool:
    if not (dtype_for(x) and x.requires_grad and x.is_contiguous() and is_plain(weight)):
        return False
    alike = weight.dtype is x.dtype and weight.shape == x.shape[-1:]
    return alike and inputs.may_absorb("rms_norm", x)


class _Norm(nodes.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.settings, ctx.scope = settings[:2], scope.current.get()
        return ops.rms_norm(x, weight, *settings), x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_x: Tensor) -> tuple[Any, ...]:
        with scope.resumed(ctx.scope):
            grads = ops.add_rms_norm_backward(grad_out, grad_x, *ctx.saved_tensors, *ctx.settings)
        return *grads, None
