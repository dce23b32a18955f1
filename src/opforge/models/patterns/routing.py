"""A router's choice of experts, and their weights."""

import math
from typing import Any, NamedTuple

import torch

from opforge import ops
from opforge.models.patterns.fusion import (
    Fusion,
    Search,
    before_casts,
    before_upcast,
    cast,
    dtype_sources,
    either_order,
    fits,
    is_autocast,
    is_number,
    promoted,
)
from opforge.models.tracing.graph import Node

_SIGMOID_EPS = 1e-20
"""What moe_topk adds to a sum of sigmoids. Beside a softmax's best scores it is under rounding."""


class _Routing(NamedTuple):
    logits: Node
    top: Node
    """The call of topk that chooses the experts."""
    axes: tuple[int, ...]
    """Every axis that the code names. Each must turn out to be the last."""
    scoring: str = "softmax"
    normalize: bool = False
    bias: Node | None = None
    groups: tuple[int, int, int] | None = None
    """How many, their size, and how many are chosen."""
    scale: float = 1.0


def match_routing(node: Node, search: Search) -> Fusion | None:
    found = _scaled(before_casts(node))
    if found is None or not (result := dtype_sources(node, (found.logits,))):
        return None
    ids = [each for each in search.nodes if _item(each, 1) is found.top]
    if len(ids) != 1 or any(type(axis) is not int for axis in found.axes):
        return None
    explicit = node.op == "cast" or (node.op == "softmax" and node.args[2] is not None)
    inputs = (found.logits, found.top.args[1], *found[2:], result, explicit)
    return Fusion(("moe_topk",), (node, ids[0]), route, inputs)


def _item(node: Any, index: int) -> Any:
    match node:
        case Node("getitem", [Node("topk", [_, int(), _, True]) as top, int(at)]) if at == index:
            return top
    return None


def _scaled(node: Any) -> _Routing | None:
    for weights, scale in either_order(node, "mul"):
        if is_number(scale) and (found := _normalised(weights)):
            return found._replace(scale=float(scale))
    return _normalised(node)


def _normalised(node: Any) -> _Routing | None:
    match node:
        case Node("softmax", [best, axis, _]) if top := _item(before_upcast(best), 0):
            return _Routing(before_upcast(top.args[0]), top, (axis, top.args[2]), normalize=True)
        case Node("div", [weights, total]) if found := _chosen(weights):
            guarded = [each for each, eps in either_order(total, "add") if eps == _SIGMOID_EPS]
            match guarded[0] if guarded else total:
                case Node("sum", [same, axis, True]) if same is weights:
                    exact = bool(guarded) if found.scoring == "sigmoid" else found.bias is None
                    axes = (*found.axes, axis)
                    return found._replace(normalize=True, axes=axes) if exact else None
    return _chosen(node)


def _chosen(node: Any) -> _Routing | None:
    """The scores of the chosen experts."""
    axes: tuple[int, ...]
    if top := _item(node, 0):
        scores, axes = top.args[0], (top.args[2],)
    else:
        match node:
            case Node("gather", [scores, axis, ids]) if top := _item(ids, 1):
                axes = (axis, top.args[2])
            case _:
                return None
    match scores:
        case Node("softmax", [logits, axis, _]):
            found = _Routing(before_upcast(logits), top, (*axes, axis))
        case Node("sigmoid", [logits]):
            found = _Routing(before_upcast(logits), top, axes, "sigmoid")
        case _:
            return None
    ranked, groups = _without_groups(top.args[0])
    if ranked is scores:
        return found._replace(groups=groups)
    for same, bias in either_order(ranked, "add"):
        if same is scores and isinstance(bias, Node) and bias.op in ("state", "input"):
            return found._replace(bias=bias, groups=groups)
    return None


def _without_groups(node: Any) -> tuple[Any, tuple[int, int, int] | None]:
    """The scores, before those outside the best groups are made -inf as DeepSeek-V3 does it."""
    match node:
        case Node("masked_fill", [scores, Node("invert", [Node("bool", [mask])]), fill]):
            pass
        case _:
            return node, None
    match mask:
        case Node(
            "reshape", [Node("expand", [column, (-1, int(count), int(size))]), (-1, experts)]
        ):
            pass
        case _:
            return node, None
    match column:
        case Node("unsqueeze", [Node("scatter", [Node("zeros_like", [sums]), 1 | -1, ids, 1]), -1]):
            best_groups = _item(ids, 1)
        case _:
            return node, None
    match best_groups, sums:
        case Node("topk", [ranked, chosen, 1 | -1, _]), Node("sum", [two, -1, False]):
            match _item(two, 0):
                case Node("topk", [Node("reshape", [same, shape]), 2, -1, _]):
                    same_values = ranked is sums and same is scores and fill == -math.inf
                    if same_values and shape == (-1, count, size) and experts == count * size:
                        return scores, (count, size, chosen)
    return node, None


def route(
    logits: Any,
    k: int,
    axes: tuple[int, ...],
    scoring: str,
    normalize: bool,
    bias: Any,
    groups: tuple[int, int, int] | None,
    scale: float,
    result: tuple[int, ...],
    explicit: bool,
) -> Any:
    """`explicit` is whether the code names the weights' dtype, which autocast may else choose."""
    if not fits(logits) or logits.ndim == 0 or not 1 <= k <= logits.shape[-1]:
        return None
    if any(axis not in (-1, logits.ndim - 1) for axis in axes):
        return None
    if bias is not None and not (fits(bias) and bias.shape == logits.shape[-1:]):
        return None
    count, size, chosen = groups or (1, logits.shape[-1], 1)
    if groups and not (logits.shape[1:] == (count * size,) and k <= chosen * size):
        return None
    logits = cast(logits, promoted(result, (logits,)))
    if not explicit and logits.dtype is not torch.float32 and is_autocast(logits):
        return None
    return ops.moe_topk(
        logits, k, normalize, scoring, cast(bias, torch.float32), count, chosen, scale
    )
