"""Linear layers and the SwiGLU MLP, with all of their products in FP8.

FP8 tensor cores need both operands dense along the axis that is summed, so the backward pass
needs transposes. They are made with the codes, and are all that is kept of an input.

The forward pass is close to being bound by the host, so it makes no call that it can do without.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opforge import ops
from opforge.frameworks.torch import nodes
from opforge.runtime import scope


class _Format(NamedTuple):
    dtype: torch.dtype
    headroom: float


# The headroom costs at most 3 of the 18 powers of two that e4m3 spans, and 8 of e5m2's 32.
_VALUES = _Format(torch.float8_e4m3fn, 8.0)
_GRADIENTS = _Format(torch.float8_e5m2, 256.0)

GROUP = 3
"""The most matrices that quantize_transpose joins."""


_Operand = tuple[Any, Any, Tensor]
"""Codes, their transpose and their scale. Either of the first two may be None."""


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype
) -> Any:
    """The results, in dtype, of up to GROUP trained layers that read x."""
    return _Linears.apply(dtype, torch.is_grad_enabled(), x, *weights, *biases)


def swiglu_mlp(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype
) -> Any:
    """weights are those of gate, up and down, all trained, and the bias is down's."""
    last: list[Callable[[], Tensor]] = []
    blank = _SwigluMlp.apply(last, dtype, torch.is_grad_enabled(), x, *weights, bias)
    return nodes.filled(blank, last.pop())


def traceable_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For torch.compile: one operator, which finds exact scales and shares no work."""
    return ops.quantized_linear(x, weight, bias, _VALUES.dtype, False, _GRADIENTS.dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _quantize(parts: Sequence[Tensor], axis: int, form: _Format, copies: str) -> Any:
    y, z = (*parts, None, None)[1:GROUP]
    return ops.quantize_transpose(parts[0], y, z, axis, form.dtype, copies, form.headroom)


def _quantize_gate(halves: Sequence[Tensor], dy: Tensor | None, form: _Format, copies: str) -> Any:
    return ops.quantize_swiglu(halves[0], halves[1], dy, form.dtype, copies, form.headroom)


def _copies(x: Tensor, recorded: bool) -> tuple[str, str]:
    """Those to make of an input [tokens, width], and of the weights.

    A weight's transpose is kept only where that is small beside the activations: it would otherwise
    undo much of what sharding saves. If it is not kept, the backward pass makes it.
    """
    if not recorded:
        return "plain", "plain"
    return "both", "both" if x.shape[0] >= 2 * x.shape[1] else "plain"


def _input_gradient(
    grad: _Operand, kept: Sequence[Any], weights: Sequence[Tensor], dtype: torch.dtype
) -> Any:
    """kept: the weights' transposed codes, or None, and their scale."""
    codes, _, grad_scale = grad
    transposed, scale = (
        _quantize(weights, 0, _VALUES, "transposed")[1:] if kept[0] is None else kept
    )
    if transposed.shape[1] != codes.shape[1]:
        transposed = transposed[:, : codes.shape[1]]
    return ops.scaled_matmul(codes, transposed, grad_scale, scale, None, dtype)


def _weight_gradients(grad: _Operand, kept: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """kept: the input's transposed codes and their scale."""
    joined = ops.scaled_matmul(grad[1], kept[0], grad[2], kept[1], None, weights[0].dtype)
    return joined.split([weight.shape[0] for weight in weights])


def _bias_gradient(grad: Tensor, needed: bool) -> Tensor | None:
    return _rows(grad).sum(0, dtype=torch.float32) if needed else None


def _result(a: Tensor, b: Tensor, scales: Sequence[Tensor], bias: Any, dtype: torch.dtype) -> Any:
    bias = None if bias is None else bias.to(dtype)
    return ops.scaled_matmul(a, b, scales[0], scales[1], bias, dtype, True)


class _Linears(nodes.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, recorded: bool, x: Tensor, *parameters: Any) -> Any:
        count, rows = len(parameters) // 2, _rows(x)
        weights, biases = parameters[:count], parameters[count:]
        of_inputs, of_weights = _copies(rows, recorded)
        a, *a_kept = _quantize([rows], 0, _VALUES, of_inputs)
        b, *b_kept = _quantize(weights, 0, _VALUES, of_weights)
        ctx.save_for_backward(*a_kept, *b_kept, *weights)
        ctx.x_shape, ctx.x_dtype, ctx.scope = x.shape, x.dtype, scope.current.get()
        # A product each, and none a view: a model may reshape its results, or edit them in place.
        parts = b.split_with_sizes([weight.shape[0] for weight in weights]) if count > 1 else [b]
        a, scales = a.view(x.shape), (a_kept[1], b_kept[1])
        return tuple(
            _result(a, part, scales, bias, dtype) for part, bias in zip(parts, biases, strict=True)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved, needs_x, grad_x = ctx.saved_tensors, ctx.needs_input_grad[2], None
        x_kept, weights_kept, weights = saved[:2], saved[2:4], saved[4:]
        with scope.resumed(ctx.scope):  # A GPU's backward pass has a thread of its own.
            grad = _quantize(
                [*map(_rows, grads)], 1, _GRADIENTS, "both" if needs_x else "transposed"
            )
            if needs_x:
                grad_x = _input_gradient(grad, weights_kept, weights, ctx.x_dtype).view(ctx.x_shape)
            grad_weights = _weight_gradients(grad, x_kept, weights)
        grad_biases = map(_bias_gradient, grads, ctx.needs_input_grad[-len(grads) :])
        return None, None, grad_x, *grad_weights, *grad_biases


class _SwigluMlp(nodes.Function):
    """The gate's result and gradients are only ever written as codes."""

    @staticmethod
    def forward(
        ctx: Any, last: list[Any], dtype: torch.dtype, recorded: bool, x: Tensor, *parameters: Any
    ) -> Any:
        gate, up, down, bias = parameters
        rows, leading = _rows(x), x.shape[:-1]
        of_inputs, of_weights = _copies(rows, recorded)
        a, *a_kept = _quantize([rows], 0, _VALUES, of_inputs)
        b, *b_kept = _quantize([gate, up], 0, _VALUES, of_weights)
        halves = _result(a, b, (a_kept[1], b_kept[1]), None, dtype).chunk(2, 1)
        c, *c_kept = _quantize_gate(halves, None, _VALUES, of_inputs)
        d, *d_kept = _quantize([down], 0, _VALUES, of_weights)
        ctx.save_for_backward(*a_kept, *b_kept, *c_kept, *d_kept, *halves, gate, up, down)
        ctx.x_shape, ctx.x_dtype, ctx.scope = x.shape, x.dtype, scope.current.get()
        last.append(lambda: _result(c.view(*leading, -1), d, (c_kept[1], d_kept[1]), bias, dtype))
        return nodes.blank(x, (*leading, down.shape[0]), dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved, needs_x, grad_x = ctx.saved_tensors, ctx.needs_input_grad[3], None
        x_kept, pair_kept, hidden_kept, down_kept, halves, pair, down = (
            saved[start : start + 2] for start in range(0, len(saved), 2)
        )
        with scope.resumed(ctx.scope):
            grad = _quantize([_rows(dy)], 1, _GRADIENTS, "both")
            grad_down = _weight_gradients(grad, hidden_kept, down)
            grad = _input_gradient(grad, down_kept, down, dy.dtype)
            copies = "both" if needs_x else "transposed"
            grad = _quantize_gate(halves, grad, _GRADIENTS, copies)
            if needs_x:
                grad_x = _input_gradient(grad, pair_kept, pair, ctx.x_dtype).view(ctx.x_shape)
            grad_pair = _weight_gradients(grad, x_kept, pair)
        grad_bias = _bias_gradient(dy, ctx.needs_input_grad[-1])
        return None, None, None, grad_x, *grad_pair, *grad_down, grad_bias
