"""The fused kernels behind PyTorch's scaled_dot_product_attention.

They are called directly because the public function hides the logsumexp, without which the
backward pass would have to repeat the forward one.
"""

from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from opforge import Tensor
from opforge.frameworks.torch import compat

from ..single_precision import too_precise
from .scores import scale_of

PLATFORMS = ("cpu", "cuda", "rocm")

fused = compat.attention


def plan(q: Tensor, *others: Any) -> str | None:
    if None in vars(fused).values():
        return "needs attention kernels that this PyTorch does not have"
    return too_precise(q)


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if not (q.numel() and k.numel()):
        return q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    (batch, heads, length, size), scale = q.shape, scale_of(q, scale)
    if scale <= 0:  # The kernels mask before they scale.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    q, k, v = map(_aligned, (q, k, v))

    backend = _backend(q, k, v, causal)
    if q.is_cpu:
        results = fused.flash_attention_for_cpu(q, k, v, 0, causal, scale=scale)
    elif backend == SDPBackend.FLASH_ATTENTION:
        results = fused.flash_attention(q, k, v, 0, causal, scale=scale)
    elif backend == SDPBackend.CUDNN_ATTENTION:
        results = fused.cudnn_attention(q, k, v, None, True, 0, causal, scale=scale)
    else:
        results = fused.efficient_attention(
            q, _ungrouped(k, heads), _ungrouped(v, heads), None, True, 0, causal, scale=scale
        )
    return results[0][..., :size], results[1].reshape(batch, heads, -1)[..., :length]


def backward(
    dy: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    if not (q.numel() and k.numel()):
        return tuple(each.new_zeros(each.shape) for each in (q, k, v))
    (_, heads, length, size), scale = q.shape, scale_of(q, scale)
    if scale <= 0:
        sign = -1 if scale else 0
        grad_q, *others = backward(dy, q * sign, k, v, out, logsumexp, causal, -scale or 1.0)
        return grad_q * sign, *others
    dy, q, k, v, out = map(_aligned, (dy, q, k, v, out))
    logsumexp = logsumexp.float().contiguous()
    if logsumexp.data_ptr() % 16:
        logsumexp = logsumexp.clone()
    given, lengths = (dy, q, k, v, out), (None, None, length, k.shape[2])
    seed = q.new_empty((), dtype=torch.int64)  # Only dropout reads it.

    with torch.enable_grad():  # Some kernels take fewer sizes when there are gradients.
        backend = _backend(q.detach().requires_grad_(), k, v, causal)
    if q.is_cpu:
        grads = fused.flash_attention_for_cpu_backward(*given, logsumexp, 0, causal, scale=scale)
    elif backend == SDPBackend.FLASH_ATTENTION:
        state = q.new_empty(2, dtype=torch.uint64)
        grads = fused.flash_attention_backward(
            *given, logsumexp, *lengths, 0, causal, state, seed, scale=scale
        )
    elif backend == SDPBackend.CUDNN_ATTENTION:
        grads = fused.cudnn_attention_backward(
            *given, logsumexp[..., None], seed, seed, None, *lengths, 0, causal, scale=scale
        )
    else:
        if not torch.version.hip:
            logsumexp = pad(logsumexp, (0, -length % 32), value=torch.inf)
        # It reads `out` as its own forward pass lays it out.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        repeated = (dy, q, _ungrouped(k, heads), _ungrouped(v, heads))
        wanted = (True, True, True, False)
        grad_q, *shared, _ = fused.efficient_attention_backward(
            *repeated, None, out, logsumexp, seed, seed, 0, wanted, causal, scale=scale
        )
        grads = grad_q, *[each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared]
    return tuple(each[..., :size] for each in grads)


def _backend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> SDPBackend | None:
    """PyTorch's own choice on a GPU. Each gives the same logsumexp, so the passes may differ."""
    if q.is_cpu:
        return None
    return SDPBackend(fused.choose(q, k, v, is_causal=causal, enable_gqa=True))


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """With dense rows that start on 16 bytes and hold a multiple of 8 elements."""
    if spare := -tensor.shape[-1] % 8:
        return pad(tensor, (0, spare)).contiguous()
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % 16 or any(step % 8 or not step for step in outer):
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor


def _ungrouped(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    group = heads // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, 1)
