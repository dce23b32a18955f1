"""One token, or a short prompt, through the whole model, in six operators a layer."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opforge.models.generation.architecture import Architecture, Layer, Linear, Norm
from opforge.models.generation.products import Matrices, joined_bias, products
from opforge.models.generation.workspace import Workspace

Arguments = tuple[Any, ...]
"""Those of an operator after its input. They are put together once, and not for each token."""


class _Layer(NamedTuple):
    qkv: Arguments
    cache: Arguments
    rope: Arguments
    attention: Arguments
    out: Arguments
    after_attention: Arguments | None
    gated: Arguments
    down: Arguments
    after_mlp: Arguments | None


class _Weights(NamedTuple):
    source: list[Matrices]
    layers: tuple[_Layer, ...]
    head: Arguments


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Step:
    """Reads the workspace's tokens, extends its cache, and advances its counters.

    It holds the weights detached, so that their memory lasts if the model is moved meanwhile.
    """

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
        self._architecture = architecture
        self._biases = [self._bias(*each) for each in enumerate(products(architecture))]
        self._weights = self._arguments(matrices)
        self._embedding, self._soft_cap = architecture.embedding.detach(), architecture.soft_cap
        scale = architecture.embedding_scale
        self._scale = None if scale is None else keep("scale", scale)

    def run(self, ops: Any, do: Callable[..., Any] = _call) -> torch.Tensor:
        """The float32 logits [rows, vocabulary].

        PyTorch's own functions work in place and go through `do`, so that they can be recorded.
        """
        space, weights = self._workspace, self._weights
        x = self._hidden(ops, do, weights, space.tokens, space.positions)
        logits = self._logits(ops, do, weights, x)
        do(space.counters.add_, 1)
        return logits

    def run_prompt(
        self, ops: Any, matrices: list[Matrices], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """The logits that follow tokens [rows, count], which are cached from the slot on."""
        weights = self._weights if matrices is self._weights.source else self._arguments(matrices)
        x = self._hidden(ops, _call, weights, tokens.flatten(), positions.flatten())
        return self._logits(ops, _call, weights, x.unflatten(0, tokens.shape)[:, -1].contiguous())

    def _hidden(
        self,
        ops: Any,
        do: Callable[..., Any],
        weights: _Weights,
        tokens: torch.Tensor,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        linear, gated_linear = ops.decode_linear, ops.decode_gated_linear
        rope_cache, attend = ops.rope_cache, ops.decode_attention
        x = self._embedding.new_empty(len(tokens), self._embedding.shape[1])
        do(functools.partial(torch.index_select, out=x), self._embedding, 0, tokens)
        if self._scale is not None:
            do(x.mul_, self._scale)
        for layer in weights.layers:
            q = rope_cache(linear(x, *layer.qkv), *layer.cache, positions, *layer.rope)
            y = attend(q, *layer.attention).flatten(1)
            if layer.after_attention is None:
                x = linear(y, *layer.out, x)
            else:
                x = do(ops.rms_norm(linear(y, *layer.out), *layer.after_attention).add_, x)
            y = gated_linear(x, *layer.gated)
            if layer.after_mlp is None:
                x = linear(y, *layer.down, x)
            else:
                x = do(ops.rms_norm(linear(y, *layer.down), *layer.after_mlp).add_, x)
        return x

    def _logits(
        self, ops: Any, do: Callable[..., Any], weights: _Weights, x: torch.Tensor
    ) -> torch.Tensor:
        logits: torch.Tensor = ops.decode_linear(x, *weights.head)
        if self._soft_cap is not None:
            do(logits.div_, self._soft_cap)
            do(logits.tanh_)
            do(logits.mul_, self._soft_cap)
        return logits

    def key(self) -> list[Any]:
        """Every address and number that a graph of this step would hold."""
        ends = (self._embedding, self._scale, self._soft_cap)
        _, layers, head = self._weights
        return list(map(_addresses, itertools.chain((ends, head), *layers)))

    def _arguments(self, matrices: list[Matrices]) -> _Weights:
        *rest, head = (
            (*each.weights, bias, each.scales)
            for each, bias in zip(matrices, self._biases, strict=True)
        )
        architecture, buffers = self._architecture, self._workspace.buffers
        layers = tuple(
            self._layer(layer, buffers[index], *rest[4 * index : 4 * index + 4])
            for index, layer in enumerate(architecture.layers)
        )
        return _Weights(
            matrices, layers, (*_single(head), None, *_norm(architecture.norm), torch.float32)
        )

    def _bias(self, index: int, group: tuple[Linear, ...]) -> torch.Tensor | None:
        if all(each.bias is None for each in group):
            return None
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
            norms = (attention.q_norm.weight.detach(), *_norm(attention.k_norm))
        return _Layer(
            (*qkv, None, *_norm(layer.before_attention)),
            (*cache, space.slot),
            (*tables, *norms, attention.interleaved),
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
    return norm.weight.detach(), norm.eps, norm.offset, norm.round_first


def _addresses(arguments: Arguments | None) -> list[Any]:
    """The tensors are detached and contiguous, so neither subclasses nor strides matter."""
    return [
        (each.data_ptr(), each.shape, each.dtype) if type(each) is torch.Tensor else each
        for each in arguments or ()
    ]
