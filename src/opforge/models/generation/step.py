"""One token through the whole model, in six operators a layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opforge.models.generation.architecture import Architecture, Layer, Linear, Norm
from opforge.models.generation.products import Matrices, joined_bias, products
from opforge.models.generation.workspace import Workspace

Arguments = tuple[Any, ...]
"""Those of an operator after its input. They are put together once, and not for each token."""


class _Layer(NamedTuple):
    qkv: Arguments
    rope: Arguments
    attention: Arguments
    out: Arguments
    after_attention: Arguments | None
    gated: Arguments
    down: Arguments
    after_mlp: Arguments | None


class Step:
    """Reads the workspace's tokens, extends its cache, and advances its counters."""

    def __init__(
        self, architecture: Architecture, matrices: list[Matrices], workspace: Workspace
    ) -> None:
        self._workspace = workspace
        keep = workspace.keep
        count = min(workspace.capacity, architecture.max_positions or workspace.capacity)
        self._tables = [
            (keep(("cos", index), cos), keep(("sin", index), sin))
            for index, (cos, sin) in enumerate(architecture.rotary(count))
        ]
        *rest, head = (
            (*each.weights, self._bias(index, group), each.scales)
            for index, (group, each) in enumerate(
                zip(products(architecture), matrices, strict=True)
            )
        )
        self._layers = tuple(
            self._layer(layer, workspace.buffers[index], *rest[4 * index : 4 * index + 4])
            for index, layer in enumerate(architecture.layers)
        )
        self._head = (*_single(head), None, *_norm(architecture.norm), torch.float32)
        self._embedding, self._soft_cap = architecture.embedding, architecture.soft_cap
        scale = architecture.embedding_scale
        self._scale = None if scale is None else keep("scale", scale)

    def run(self, ops: Any) -> torch.Tensor:
        """The float32 logits [rows, vocabulary]."""
        linear, gated_linear = ops.decode_linear, ops.decode_gated_linear
        rope_cache, attend = ops.rope_cache, ops.decode_attention
        x = self._embedding.index_select(0, self._workspace.tokens)
        if self._scale is not None:
            x *= self._scale
        for qkv, rope, attention, out, after_attention, gated, down, after_mlp in self._layers:
            y = attend(rope_cache(linear(x, *qkv), *rope), *attention).flatten(1)
            if after_attention is None:
                x = linear(y, *out, x)
            else:
                x = x + ops.rms_norm(linear(y, *out), *after_attention)
            y = gated_linear(x, *gated)
            if after_mlp is None:
                x = linear(y, *down, x)
            else:
                x = x + ops.rms_norm(linear(y, *down), *after_mlp)
        logits: torch.Tensor = linear(x, *self._head)
        if self._soft_cap is not None:
            logits.div_(self._soft_cap).tanh_().mul_(self._soft_cap)
        self._workspace.counters.add_(1)
        return logits

    def key(self) -> list[Any]:
        """Every address and number that a graph of this step would hold."""
        ends = (self._embedding, self._scale, self._soft_cap)
        return list(_flattened((ends, self._layers, self._head)))

    def _bias(self, index: int, group: tuple[Linear, ...]) -> torch.Tensor | None:
        if len(group) == 1 or all(each.bias is None for each in group):
            return group[0].bias
        return self._workspace.keep(("bias", index), joined_bias(group))

    def _layer(
        self,
        layer: Layer,
        cache: Arguments,
        qkv: Arguments,
        out: Arguments,
        gated: Arguments,
        down: Arguments,
    ) -> _Layer:
        attention, space = layer.attention, self._workspace
        tables = (None, None) if attention.tables is None else self._tables[attention.tables]
        norms: Arguments = (None, None, 1e-6, 0.0, True)
        if attention.q_norm and attention.k_norm:
            norms = (attention.q_norm.weight, *_norm(attention.k_norm))
        return _Layer(
            (*qkv, None, *_norm(layer.before_attention)),
            (*cache, space.slot, space.positions, *tables, *norms, attention.interleaved),
            (
                *cache,
                space.starts,
                space.slot,
                attention.scale,
                attention.window,
                attention.soft_cap,
            ),
            _single(out),
            _norm(layer.after_attention) if layer.after_attention else None,
            (*gated, *_norm(layer.before_mlp), layer.activation),
            _single(down),
            _norm(layer.after_mlp) if layer.after_mlp else None,
        )


def _single(product: Arguments) -> Arguments:
    weight, bias, scales = product
    return weight, None, None, bias, scales


def _norm(norm: Norm) -> Arguments:
    return norm.weight, norm.eps, norm.offset, norm.round_first


def _flattened(values: Arguments) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _flattened(value)
        elif isinstance(value, torch.Tensor):
            yield value.data_ptr(), value.shape, value.stride(), value.dtype
        else:
            yield value
