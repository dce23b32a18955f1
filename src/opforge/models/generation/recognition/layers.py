"""Reads a dense decoder out of a model's traced logits, from the last step back to the first."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from opforge.models.generation import architecture as parts
from opforge.models.generation.recognition.tables import Tables
from opforge.models.patterns.fusion import (
    Search,
    before_upcast,
    dtype_sources,
    either_order,
    halves_of,
    is_number,
    last_axis,
)
from opforge.models.patterns.gates import find_activation
from opforge.models.patterns.norms import find_norm
from opforge.models.patterns.rotary import find_rotation
from opforge.models.tracing.graph import Node, Unproved
from opforge.models.tracing.program import Program

Later = Callable[[], Any]
"""Gives a part from the tensors that the model has at that moment."""

_ACTIVATIONS = {"silu": "silu", "none": "gelu", "tanh": "gelu_tanh"}
_NOTHING_INSIDE = Search((), lambda call: None)


class _Live(functools.partial[Any]):
    """A field that is read from the model each time."""


def _part(cls: Any, **fields: Any) -> _Live:
    return _Live(lambda: cls(**{k: v() if type(v) is _Live else v for k, v in fields.items()}))


def _differs(what: str) -> NoReturn:
    raise Unproved(f"differs from a dense decoder in {what}")


def _passed_on(node: Any) -> Any:
    """Less the calls that change no value."""
    match node:
        case Node("contiguous", [x]) | Node("dropout", [x, 0, _]) | Node("dropout", [x, _, False]):
            return _passed_on(x)
    return node


class Reader:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._tables = Tables(program, lambda: self.tensors[0]())
        self.tensors: list[Later] = []
        """All that the step reads."""

    def architecture(self, logits: Node) -> Later:
        logits, soft_cap = _uncapped(before_upcast(logits))
        kept, head = self._linear(logits, "its head")
        match kept:
            case Node("getitem", [x, (slice(stop=None), slice(start=0, stop=None), slice())]):
                kept = x
        x, norm = self._norm(kept, "its last norm")
        layers: list[Later] = []
        places: list[int] = []
        while x.op == "add":
            x, layer, place = self._layer(x)
            layers.insert(0, layer)
            places.insert(0, place)
        if not layers or places != list(range(len(layers))):
            _differs("how its layers share the cache")
        embedding, scale = self._embedding(x)
        return _part(
            parts.Architecture,
            embedding=embedding,
            embedding_scale=scale,
            layers=_Live(lambda: tuple(layer() for layer in layers)),
            norm=norm,
            head=head,
            soft_cap=soft_cap,
            rotary=self._tables.compute,
            max_positions=self._tables.max_positions,
        )

    def _tensor(self, node: Any, rows: slice | None = None, checked: bool = True) -> Any:
        if node is None:
            return None
        if not isinstance(node, Node) or node.op != "state":
            _differs("a weight that it computes")
        whole = self._program.define(f"def read():\n    return {node.target}\n")
        self.tensors += [whole] * checked
        return _Live(whole if rows is None else lambda: whole()[rows])

    def _embedding(self, node: Any) -> tuple[Any, Any]:
        scale = None
        for rows, factor in either_order(node, "mul"):
            match factor:
                case Node("cast", [Node("state") as number, Node("state")]):
                    node, scale = rows, self._tensor(number, checked=False)
        match _passed_on(node):
            case Node("embedding", [Node("input", target="input_ids"), weight, None]):
                if scale is None or scale().ndim == 0:
                    return self._tensor(weight), scale
        _differs("its embedding")

    def _linear(self, node: Any, what: str, rows: slice | None = None) -> tuple[Any, Later]:
        if cut := last_axis(node):
            whole, start, stop, step = cut
            if step == 1 and type(start) is int and not isinstance(stop, Node) and rows is None:
                return self._linear(whole, what, slice(start, stop))
        match _passed_on(node):
            case Node("linear", [x, weight, bias]):
                weight, bias = self._tensor(weight, rows), self._tensor(bias, rows)
                return _passed_on(x), _part(parts.Linear, weight=weight, bias=bias)
        _differs(what)

    def _norm(self, node: Any, what: str) -> tuple[Any, Later]:
        x, norm = self._optional_norm(node)
        return (x, norm) if norm else _differs(what)

    def _optional_norm(self, node: Any) -> tuple[Any, Later | None]:
        node = _passed_on(node)
        found = find_norm(node)
        if found is None or found.centred or found.weight is None:
            return node, None
        if dtype_sources(node, (found.x, found.weight)) not in ((0,), (1,), (0, 1)):
            _differs("the dtype of a norm")
        settings = {"eps": found.eps, "offset": found.offset, "round_first": found.round_first}
        return found.x, _part(parts.Norm, weight=self._tensor(found.weight), **settings)

    def _layer(self, node: Node) -> tuple[Any, Later, int]:
        """Its input, the layer, and its place in the cache."""
        middle, branch = _residual(node)
        mixed, after_mlp = self._optional_norm(branch)
        product, down = self._linear(mixed, "its MLP")
        normed, gate, up, activation = self._gate(product)
        source, before_mlp = self._norm(normed, "the norm before its MLP")
        x, branch = _residual(middle)
        mixed, after_attention = self._optional_norm(branch)
        normed, attention, place = self._attention(mixed)
        first_source, before_attention = self._norm(normed, "the norm before attention")
        if source is not middle or first_source is not x:
            _differs("its residual connections")
        layer = _part(
            parts.Layer,
            before_attention=before_attention,
            after_attention=after_attention,
            before_mlp=before_mlp,
            after_mlp=after_mlp,
            attention=attention,
            gate=gate,
            up=up,
            down=down,
            activation=activation,
        )
        return x, layer, place

    def _gate(self, node: Any) -> tuple[Any, Later, Later, str]:
        for activated, other in either_order(node, "mul"):
            if (found := find_activation(activated, _NOTHING_INSIDE)) is None:
                continue
            if (packed := halves_of(found[0], other)) is not None:
                rows = self._linear(packed, "its MLP")[1]().weight.shape[0]
                self._program.pin(f"len({packed.args[1].target})", rows)
                x, gate = self._linear(packed, "its MLP", slice(rows // 2))
                same, up = self._linear(packed, "its MLP", slice(rows // 2, None))
            else:
                (x, gate), (same, up) = (self._linear(n, "its MLP") for n in (found[0], other))
            if same is x:
                return x, gate, up, _ACTIVATIONS[found[1]]
        _differs("its MLP")

    def _attention(self, node: Any) -> tuple[Any, Later, int]:
        merged, o = self._linear(node, "what follows attention")
        match merged:
            case Node("reshape", [Node("attend", operands), (batch, tokens, -1)]):
                q, k, v, mask, scale, stated_window, soft_cap = operands
            case _:
                _differs("what follows attention")
        match k, v, mask:
            case Node("cached", [k, place]), Node("cached", [v, same]), Node(
                "mask", [True, window]
            ):
                if same != place or stated_window not in (None, window) or not is_number(scale):
                    _differs("the settings of attention")
            case _:
                _differs("its cache or its mask")

        turns = find_rotation(q), find_rotation(k)
        tables, interleaved = None, False
        if turns[0] and turns[1] and turns[0][1:] == turns[1][1:]:
            q, k, interleaved = turns[0].x, turns[1].x, turns[0].form.interleaved
            tables = self._tables.index(turns[0])
        (x, size, wq, q_norm), *others = (self._heads(each) for each in (q, k, v))
        (_, _, wk, k_norm), (_, _, wv, v_norm) = others
        if v_norm or any(other[0] is not x or other[1] != size for other in others):
            _differs("its projections")
        if not _are_leading_sizes(batch, tokens, x) or _settings(q_norm) != _settings(k_norm):
            _differs("its heads")
        if turns[0] and not self._tables.fits(turns[0], size):
            _differs("the shape of its rotary tables")
        attention = _part(
            parts.Attention,
            q=wq,
            k=wk,
            v=wv,
            o=o,
            q_norm=q_norm,
            k_norm=k_norm,
            head_size=size,
            tables=tables,
            interleaved=interleaved,
            scale=float(scale),
            window=window,
            soft_cap=soft_cap,
        )
        return x, attention, place

    def _heads(self, node: Any) -> tuple[Any, int, Later, Later | None]:
        """A projection as [batch, heads, tokens, size]: its input, size, weights and norm."""
        node, norm = self._optional_norm(node)
        match node:
            case Node("transpose", [node, 1, 2]):
                node, norm = (node, norm) if norm else self._optional_norm(node)
            case _:
                _differs("its heads")
        match node:
            case Node("reshape", [projected, (batch, tokens, -1, int(size))]):
                x, linear = self._linear(projected, "its projections")
                if _are_leading_sizes(batch, tokens, x):
                    return x, size, linear, norm
        _differs("its heads")


def _settings(norm: Later | None) -> Any:
    return norm and ((made := norm()).eps, made.offset, made.round_first, made.weight.shape)


def _are_leading_sizes(batch: Any, tokens: Any, x: Node) -> bool:
    match batch, tokens:
        case Node("size", [one, 0]), Node("size", [other, 1]):
            return one is x and other is x
    return False


def _residual(node: Any) -> tuple[Any, Any]:
    """The stream and the branch that was added to it. Only the stream is a sum or an embedding."""
    for stream, branch in either_order(node, "add"):
        match stream:
            case Node("add" | "embedding") | Node("mul", [Node("embedding"), _]):
                return stream, branch
    _differs("its residual connections")


def _uncapped(node: Any) -> tuple[Any, float | None]:
    for curve, cap in either_order(node, "mul"):
        match curve:
            case Node("tanh", [Node("div", [logits, divisor])]) if is_number(cap):
                if divisor == cap and 0 < cap < math.inf:
                    return logits, float(cap)
    return node, None
