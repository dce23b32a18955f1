import torch

from ...norm.rms_norm.reference import rms_norm
from ...posembedding.rope_torch import on_first_columns, quarter_turn


def rope_cache(
    qkv: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot: torch.Tensor,
    positions: torch.Tensor,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    q_norm_weight: torch.Tensor | None,
    k_norm_weight: torch.Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
    interleaved: bool,
) -> torch.Tensor:
    batch, groups, capacity, size = k_cache.shape
    rows, heads = qkv.shape[0], qkv.shape[1] // size
    q, k, v = qkv.reshape(rows, heads, size).split([heads - 2 * groups, groups, groups], dim=1)

    def prepare(x: torch.Tensor, norm_weight: torch.Tensor | None) -> torch.Tensor:
        if norm_weight is not None:
            x = rms_norm(x, norm_weight, eps, offset, round_first)
        if cos is None or sin is None:
            return x.clone()
        at = positions.clamp(0, cos.shape[0] - 1)[:, None]
        return on_first_columns(
            lambda x: x * cos[at] + quarter_turn(x, interleaved) * sin[at], x, cos.shape[1]
        )

    tokens = rows // max(batch, 1)
    # Tokens beyond an end of the cache write there once more what belongs there.
    places = (slot + torch.arange(tokens, device=slot.device)).clamp(0, capacity - 1)
    token = (places - slot).clamp(0, tokens - 1)
    for cache, new in ((k_cache, prepare(k, k_norm_weight)), (v_cache, v)):
        new = new.reshape(batch, tokens, groups, size).transpose(1, 2)[:, :, token]
        cache[:, :, places] = new.where((slot + token == places)[:, None], cache[:, :, places])
    return prepare(q, q_norm_weight).contiguous()
