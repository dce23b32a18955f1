"""RMS norm and layer norm, alone or after a residual sum."""

from collections.abc import Callable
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
    has_tokens_outermost,
    is_autocast,
    is_number,
    is_row_major,
    promoted,
)
from opforge.models.projections.inputs import note_rms_norm
from opforge.models.tracing.graph import Node


class NormMatch(NamedTuple):
    x: Node
    eps: float
    centred: bool
    width: int | None = None
    """What the code says the last axis is, if it does."""
    weight: Node | None = None
    bias: Node | None = None
    offset: float = 0.0
    round_first: bool = True
    upcast: bool = True
    """Whether the code itself goes to float32, so that autocast cannot change its dtype."""
    built_in: bool = False


def match_norm(node: Node, search: Search) -> Fusion | None:
    norm = find_norm(node)
    if norm is None or not (result := dtype_sources(node, (norm.x, norm.weight, norm.bias))):
        return None
    shared = (norm.eps, norm.width, result, norm.upcast, norm.built_in)
    if norm.centred:
        return Fusion(
            ("layer_norm",), (node,), layer_norm, (norm.x, norm.weight, norm.bias, *shared)
        )
    inputs = (norm.x, norm.weight, norm.offset, norm.round_first, *shared)
    return Fusion(("rms_norm",), (node,), rms_norm, inputs)


def match_sum_and_norm(node: Node, search: Search) -> Fusion | None:
    match node:
        case Node("module", [_, Node("add", [Node() as a, Node() as b]) as total]):
            if norm := find_child_rms_norm(node, search):
                inputs = (a, b, norm.weight, norm.eps, norm.offset, norm.round_first)
                return Fusion(("add_rms_norm", "rms_norm"), (node, total), add_rms_norm, inputs)
    return None


def find_child_rms_norm(call: Node, search: Search) -> NormMatch | None:
    """If this call of a module is an RMS norm of its argument, such as add_rms_norm has."""
    child, x = call.args
    if next(child.children(), None) is not None or isinstance(child, torch.nn.Linear):
        return None
    norm = find_norm(result := search.inside(call))
    if norm is None or norm.x is not x or norm.centred or norm.weight is None:
        return None
    if norm.width or not norm.upcast or dtype_sources(result, (x, norm.weight)) not in _AS_X:
        return None
    return norm


_AS_X = ((0,), (1,), (0, 1))


def find_norm(node: Any) -> NormMatch | None:
    node = before_casts(node)
    for scaled, bias in either_order(node, "add"):
        norm = _scaled(before_casts(scaled))
        if norm and norm.centred and norm.bias is None and _is_vector(before_casts(bias)):
            return norm._replace(bias=before_casts(bias))
    return _scaled(node)


def _scaled(node: Any) -> NormMatch | None:
    for normalised, factor in either_order(node, "mul"):
        norm, (weight, offset) = _normalised(before_casts(normalised)), _weight(factor)
        if norm is None or weight is None or norm.weight or norm.bias or (offset and norm.centred):
            continue
        wide = -1 in (dtype_sources(normalised, (norm.x, weight)) or ())
        return norm._replace(weight=weight, offset=offset, round_first=not wide)
    return _normalised(node)


def _weight(factor: Any) -> tuple[Node | None, float]:
    factor = before_casts(factor)
    for weight, offset in either_order(factor, "add"):
        if is_number(offset) and _is_vector(before_casts(weight)):
            return before_casts(weight), float(offset)
    return factor if _is_vector(factor) else None, 0.0


def _is_vector(node: Any) -> bool:
    return isinstance(node, Node) and node.op in ("state", "input")


def _normalised(node: Any) -> NormMatch | None:
    match node:
        case Node("rms_norm", [x, shape, weight, float(eps)]):
            return _built_in(x, shape, weight, None, eps, centred=False)
        case Node("layer_norm", [x, shape, weight, bias, float(eps)]):
            return _built_in(x, shape, weight, bias, eps, centred=True)
        case Node("div", [rows, Node("sqrt", [spread])]):
            return _by_spread(rows, spread)
    for rows, factor in either_order(node, "mul"):
        match before_casts(factor):
            case Node("rsqrt", [spread]) | Node("div", [1, Node("sqrt", [spread])]):
                return _by_spread(rows, spread)
    return None


def _built_in(
    x: Any, shape: Any, weight: Any, bias: Any, eps: float, centred: bool
) -> NormMatch | None:
    source, weight, bias = map(before_upcast, (x, weight, bias))
    width: int | None
    match shape:
        case [int(width)] | int(width):
            pass
        case [Node("size", [rows, -1])] if before_upcast(rows) is source:
            width = None
        case Node("getattr", [vector, "shape"]) if vector is weight:
            width = None
        case _:
            return None
    return NormMatch(source, eps, centred, width, weight, bias, 0.0, False, source is not x, True)


def _by_spread(rows: Any, spread: Any) -> NormMatch | None:
    """rows / sqrt(spread), where spread is their mean square plus a number."""
    for mean, eps in either_order(spread, "add"):
        match mean:
            case Node("mean", [Node("pow", [base, 2]), -1, True]) if is_number(eps):
                pass
            case Node("mean", [Node("mul", [base, again]), -1, True]) if is_number(eps):
                if again is not base:
                    continue
            case _:
                continue
        if (x := _centred(base)) is not None and x is _centred(rows):
            return NormMatch(before_upcast(x), eps, True, upcast=before_upcast(x) is not x)
        if before_upcast(base) is before_upcast(rows):
            return NormMatch(
                before_upcast(base), eps, False, upcast=before_upcast(base) is not base
            )
    return None


def _centred(node: Any) -> Any:
    match node:
        case Node("sub", [x, Node("mean", [same, -1, True])]) if same is x:
            return x
    return None


def _takes(x: Any, width: int | None, *vectors: Any) -> bool:
    if not fits(x) or not (shape := x.shape) or (width is not None and shape[-1] != width):
        return False
    for vector in vectors:
        if vector is not None and not (fits(vector) and vector.shape == (shape[-1],)):
            return False
    return True


def _in_its_order(x: Any, built_in: bool, norm: Callable[[Any], Any]) -> Any:
    """norm(x), laid out as the model's own code would leave it. None if that takes a copy."""
    if is_row_major(x):
        return norm(x)
    if not built_in and has_tokens_outermost(x):
        return norm(x.transpose(1, 2)).transpose(1, 2)
    return None


def rms_norm(
    x: Any,
    weight: Any,
    offset: float,
    round_first: bool,
    eps: float,
    width: int | None,
    result: tuple[int, ...],
    upcast: bool,
    built_in: bool,
) -> Any:
    if not _takes(x, width, weight) or not (
        upcast or x.dtype is torch.float32 or not is_autocast(x)
    ):
        return None
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    dtype = promoted(result, (x, weight))
    if x.dtype is not dtype or weight.dtype is not dtype:
        x, weight = x.float(), weight.float()

    def norm(rows: Any) -> Any:
        out = ops.rms_norm(rows, weight, eps, offset, round_first)
        note_rms_norm(out, rows, weight, eps, offset, round_first)
        return cast(out, dtype)

    return _in_its_order(x, built_in, norm)


def layer_norm(
    x: Any,
    weight: Any,
    bias: Any,
    eps: float,
    width: int | None,
    result: tuple[int, ...],
    upcast: bool,
    built_in: bool,
) -> Any:
    if not _takes(x, width, weight, bias):
        return None
    tensors = (x, x if weight is None else weight, x if bias is None else bias)
    dtype, common = promoted(result, tensors), promoted((0, 1, 2, *result), tensors)
    # Without casts of its own, the dtype of a mixed call is for PyTorch to decide.
    if not upcast and (x.dtype is not common or (dtype is not torch.float32 and is_autocast(x))):
        return None
    x, weight, bias = cast(x, common), cast(weight, common), cast(bias, common)

    def norm(rows: Any) -> Any:
        return cast(ops.layer_norm(rows, weight, bias, eps), dtype)

    return norm(x) if built_in else _in_its_order(x, False, norm)  # PyTorch's is contiguous.


def add_rms_norm(a: Any, b: Any, weight: Any, eps: float, offset: float, round_first: bool) -> Any:
    if not (_takes(a, None, weight) and fits(b) and a.shape == b.shape):
        return None
    dtype = a.dtype if a.dtype is b.dtype else torch.float32
    if weight.dtype is not dtype or not (is_row_major(a) and is_row_major(b)):
        return None
    out, total = ops.add_rms_norm(cast(b, dtype), cast(a, dtype), weight, eps, offset, round_first)
    note_rms_norm(out, total, weight, eps, offset, round_first)
    return out, total
