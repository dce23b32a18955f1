"""Rotary embeddings: of halves or neighbours, of all columns or the first few."""

from typing import Any, NamedTuple

import torch

from opforge import ops
from opforge.models.patterns.fusion import (
    Fusion,
    Search,
    before_upcast,
    cast,
    either_order,
    fits,
    halves_of,
    has_tokens_outermost,
    is_row_major,
    last_axis,
)
from opforge.models.tracing.graph import Node


class _Form(NamedTuple):
    interleaved: bool
    """Whether a column's partner is its neighbour, in the result."""
    half_tables: bool = False
    """Whether the tables have one column for each pair."""
    gathered: bool = False
    """Whether the input has neighbours where the result has halves."""
    upcast: bool = False


class Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    form: _Form
    width: Any = None
    """How many columns rotate, if not all."""


def match_single(node: Node, search: Search) -> Fusion | None:
    found = find_rotation(node)
    return _fusion((node,), found, None) if found else None


def match_pair(node: Node, search: Search) -> Fusion | None:
    """Keys, and the queries that the same tables rotated before them."""
    if (keys := find_rotation(node)) is None:
        return None
    for earlier in reversed(search.nodes[: search.nodes.index(node)]):
        queries = find_rotation(earlier)
        if queries and queries[1:] == keys[1:]:
            return _fusion((earlier, node), queries, keys.x)
    return None


def _fusion(outputs: tuple[Node, ...], found: Rotation, keys: Node | None) -> Fusion:
    match found.cos, found.sin:
        case Node("unsqueeze", [cos, axis]), Node("unsqueeze", [sin, same]) if same == axis:
            pass
        case cos, sin:
            axis = None
    inputs = (found.x, keys, cos, sin, axis, found.width, *found.form)
    return Fusion(("rope",), outputs, rotate, inputs)


def find_rotation(node: Any) -> Rotation | None:
    match node:
        case Node("cat", [(rotated, rest), -1]) if found := _whole_rotation(rotated):
            match last_axis(found.x), last_axis(rest):
                case (x, 0, width, 1), (same, start, None, 1) if same is x and start == width:
                    return None if found.form.gathered else found._replace(x=x, width=width)
    return _whole_rotation(node)


def _whole_rotation(node: Any) -> Rotation | None:
    match node:
        case Node("cat", [(first, second), -1]):
            return _by_pairs(first, second, interleaved=False)
        case Node("flatten", [Node("stack", [(first, second), -1]), -2, -1]):
            return _by_pairs(first, second, interleaved=True)
    for straight, across in either_order(node, "add"):
        for x, cos in either_order(straight, "mul"):
            for turned, sin in either_order(across, "mul"):
                source, interleaved = _quarter_turn(before_upcast(turned))
                if source is not None and before_upcast(source) is before_upcast(x):
                    form = _Form(interleaved, upcast=before_upcast(x) is not x)
                    plain = form.upcast or (turned.op != "cast" and source is x)
                    return Rotation(before_upcast(x), cos, sin, form) if plain else None
    return None


def _quarter_turn(node: Any) -> tuple[Any, bool]:
    """x, if the node is x with each pair (a, b) made (-b, a); and whether pairs are neighbours."""
    match node:
        case Node("cat", [(Node("neg", [second]), first), -1]):
            return halves_of(first, second), False
        case Node("flatten", [Node("stack", [(Node("neg", [second]), first), -1]), -2, -1]):
            return _neighbours_of(first, second), True
    return None, False


def _neighbours_of(first: Any, second: Any) -> Any:
    match last_axis(first), last_axis(second):
        case (x, 0, None, 2), (same, 1, None, 2) if same is x:
            return x
    return None


def _by_pairs(first: Any, second: Any, interleaved: bool) -> Rotation | None:
    """a * cos - b * sin, and b * cos + a * sin."""
    match first, second:
        case Node("sub", [plus, minus]), Node("add", terms):
            products = {frozenset(t.args) for t in terms if _is_product(t)}
        case _:
            return None
    if not (_is_product(plus) and _is_product(minus)):
        return None
    for a, cos in either_order(plus, "mul"):
        for b, sin in either_order(minus, "mul"):
            if products != {frozenset((b, cos)), frozenset((a, sin))}:
                continue
            if (x := _neighbours_of(a, b)) is not None:
                return Rotation(x, cos, sin, _Form(interleaved, True, gathered=not interleaved))
            if (x := halves_of(a, b)) is not None and not interleaved:
                return Rotation(x, cos, sin, _Form(False, True))
    return None


def _is_product(node: Any) -> bool:
    return isinstance(node, Node) and node.op == "mul" and len(node.operands) == 2


def rotate(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    axis: Any,
    width: Any,
    interleaved: bool,
    half_tables: bool,
    gathered: bool,
    upcast: bool,
) -> Any:
    """q and k rotated, or q alone if k is None. The tables are yet to be unsqueezed at `axis`."""
    single, other = k is None, q if k is None else k
    if not (fits(q) and fits(other) and fits(cos) and fits(sin)):
        return None
    if q.dtype is not other.dtype or cos.dtype is not sin.dtype or cos.shape != sin.shape:
        return None
    if cos.requires_grad or sin.requires_grad or q.ndim != other.ndim or q.ndim not in (3, 4):
        return None
    if unbatched := q.ndim == 3:
        q, other = q[None], other[None]
    if unbatched or cos.ndim != 3 or axis not in (1, 2):
        if (tables := _batched(cos, sin, axis, q, other, 4 - unbatched)) is None:
            return None
        cos, sin, axis = tables
    if not _shapes_agree(q, other, cos, axis, width, half_tables):
        return None

    dtype = q.dtype if q.dtype is cos.dtype and not upcast else torch.float32
    # A sum of products keeps its input's order in memory, where a concatenation is contiguous.
    # With the tokens outermost, attention's output needs no copy.
    swap = not (half_tables or width is not None or (is_row_major(q) and is_row_major(other)))
    if swap and not (has_tokens_outermost(q) and has_tokens_outermost(other)):
        return None
    if q.dtype is cos.dtype is dtype and not (single or unbatched or half_tables or swap):
        return ops.rope(q, k, cos, sin, interleaved, axis, width is not None)
    if half_tables:
        cos, sin = doubled(cos, interleaved), doubled(sin, interleaved)
    rows = [cast(x, dtype) for x in ((q,) if single else (q, other))]
    if gathered:
        rows = [torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in rows]
    if swap:
        rows, axis = [x.transpose(1, 2) for x in rows], 3 - axis
    second = rows[0].narrow(axis, 0, 0) if single else rows[1]
    cos, sin = cast(cos, dtype), cast(sin, dtype)
    rows = list(ops.rope(rows[0], second, cos, sin, interleaved, axis, width is not None))
    if swap:
        rows = [x.transpose(1, 2) for x in rows]
    if unbatched:
        rows = [x[0] for x in rows]
    return rows[0] if single else rows


def _batched(cos: Any, sin: Any, axis: Any, q: Any, k: Any, ndim: int) -> Any:
    """Tables of any shape that broadcasts over the heads as [B, S, D], and the heads' axis."""
    if axis is not None:
        cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    if not 2 <= cos.ndim <= ndim:
        return None
    shape = (1,) * (4 - cos.ndim) + tuple(cos.shape)
    for heads in (1, 2):
        if shape[heads] == 1 and shape[3 - heads] == q.shape[3 - heads] == k.shape[3 - heads]:
            kept = (shape[0], shape[3 - heads], shape[3])
            return cos.reshape(kept), sin.reshape(kept), heads
    return None


def _shapes_agree(q: Any, k: Any, cos: Any, axis: int, width: Any, half_tables: bool) -> bool:
    batch, length, columns = cos.shape
    q_shape, k_shape = q.shape, k.shape
    rotated = q_shape[3] if width is None else width
    return bool(
        q_shape[0] == k_shape[0]
        and (batch == 1 or batch == q_shape[0])
        and length == q_shape[3 - axis] == k_shape[3 - axis]
        and columns * (1 + half_tables) == rotated <= q_shape[3] == k_shape[3]
        and rotated % 2 == 0 == q_shape[3] % 2
    )


def doubled(table: torch.Tensor, interleaved: bool) -> torch.Tensor:
    return table.repeat_interleave(2, -1) if interleaved else torch.cat((table, table), -1)
