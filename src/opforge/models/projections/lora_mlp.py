"""A SwiGLU MLP with frozen layers and an adapter on each, as one node of the autograd graph.

All that the adapters do with the MLP's wide tensors happens in the pass that SwiGLU makes anyway.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge import ops
from opforge.frameworks.package import choice
from opforge.frameworks.torch import compat, nodes
from opforge.models.projections import function, inputs, lora, matrices, sums
from opforge.models.projections.layers import Layer
from opforge.runtime import scope

MAX_RANK = 32
"""Beyond it, the kernels' large tiles do not fit in shared memory."""


def takes(x: Tensor, layers: Sequence[Any], dtype: torch.dtype) -> bool:
    """layers: the gate, up and down."""
    first = layers[0]
    for layer in layers:
        if layer.a is None or layer.dropout or layer.weight.requires_grad:
            return False
        if layer.bias is not None and layer.bias.requires_grad:
            return False
        if layer.scaling != first.scaling or layer.a.shape[0] != first.a.shape[0]:
            return False
    policy = scope.current.get().policy_key
    return has_kernels(x.device, dtype, first.a.shape[0], policy) and inputs.may_absorb("swiglu", x)


@functools.lru_cache(64)
def has_kernels(device: torch.device, dtype: torch.dtype, rank: int, policy: bytes) -> bool:
    """Whether they are known to beat the separate products, as on Hopper in 16 bits."""
    if device.type != "cuda" or torch.version.hip or dtype is torch.float32 or rank > MAX_RANK:
        return False
    if torch.cuda.get_device_capability(device)[0] != 9:
        return False
    shapes = [(1, 1), (1, 1), (1, 2 * rank), (1, rank), (1, rank), (rank, 1)]
    impl = choice(ops.lora_swiglu, *(torch.empty(s, dtype=dtype, device=device) for s in shapes))
    return impl is not None and not impl.startswith("reference")


def run(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype) -> Any:
    recipe = inputs.recipe_for(x)
    frozen = [matrices.cast(each, dtype) for layer in layers for each in layer[:2]]
    factors = [each for layer in layers for each in layer[2:4]]
    with compat.without_autocast(x):
        return _Mlp.apply(recipe, frozen, layers[0].scaling, x, *factors)


class _Mlp(nodes.Function):
    @staticmethod
    def forward(
        ctx: Any, recipe: inputs.Recipe, frozen: Any, scale: float, x: Tensor, *factors: Tensor
    ) -> Tensor:
        w_gate, bias_gate, w_up, bias_up, w_down, bias_down = frozen
        rows = matrices.rows(x, w_gate.dtype)
        like_b = factors[4].reshape(factors[1].shape)  # The last A has only to be rounded.
        low, a, (*bs, a_down) = lora.down(rows, factors[0:4:2], (*factors[1::2], like_b), 1.0)
        b_gate, b_up, b_down, a_down = rounded = *bs, a_down.reshape(factors[4].shape)
        gate, up = sums.each([[(rows, w_gate.t())], [(rows, w_up.t())]], (bias_gate, bias_up))
        inner, low_down = ops.lora_swiglu(gate, up, low, b_gate, b_up, a_down, scale)
        out = sums.one([(low_down, b_down.t()), (inner, w_down.t())], bias_down)

        ctx.remake, ctx.scale, ctx.shape, ctx.scope = recipe[0], scale, x.shape, scope.current.get()
        ctx.save_for_backward(
            *frozen, *factors, gate, up, low, low_down, a, *rounded, *recipe.tensors
        )
        return matrices.reshaped(out, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with scope.resumed(ctx.scope), compat.without_autocast(grad):
            found = (_differentiable if torch.is_grad_enabled() else _fused)(ctx, saved, grad)
        return None, None, None, *found


def _fused(ctx: Any, saved: Any, grad: Tensor) -> Sequence[Tensor | None]:
    (w_gate, w_up, w_down), wanted = saved[0:6:2], saved[6].dtype
    gate, up, low, low_down, a, b_gate, b_up, b_down, a_down, *ingredients = saved[12:]
    dy = matrices.rows(grad, gate.dtype)
    of_b_down = matrices.gradient(dy, low_down, wanted)
    dgate, dup, dlow, flat = ops.lora_swiglu_backward(
        *(torch.mm(dy, w_down), torch.mm(dy, b_down), gate, up, low, b_gate, b_up, a_down),
        ctx.scale,
        wanted is torch.float32,
    )
    dx = None
    if ctx.needs_input_grad[3]:
        dx = sums.one([(dlow, a), (dgate, w_gate), (dup, w_up)]).view(ctx.shape)
    del dgate, dup
    x = matrices.rows(ctx.remake(*ingredients), dy.dtype)
    of_a_gate, of_a_up = matrices.gradient(dlow, x, wanted).chunk(2)
    of_b_gate, of_b_up, of_a_down = flat.view(3, *b_gate.shape).unbind()
    return dx, of_a_gate, of_b_gate, of_a_up, of_b_up, of_a_down.view(a_down.shape), of_b_down


def _differentiable(ctx: Any, saved: Any, grad: Tensor) -> Sequence[Tensor | None]:
    def mlp(x: Tensor, *factors: Tensor) -> list[Tensor]:
        layers = [
            Layer(saved[i], saved[i + 1], factors[i], factors[i + 1], ctx.scale) for i in (0, 2, 4)
        ]
        gate, up = function.project(x, layers[:2], grad.dtype)
        return [function.project_gated(gate, up, "silu", layers[2], grad.dtype)]

    tensors = (ctx.remake(*saved[21:]), *saved[6:12])
    return matrices.differentiate(mlp, tensors, ctx.needs_input_grad[3:], [grad])
