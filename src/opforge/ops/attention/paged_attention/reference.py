import torch

from ..scores import by_group, scale_of
from .pages import readable_tokens


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    readable = readable_tokens(k_cache, block_table, seq_lens)
    if not len(k_cache):
        return q.new_zeros(q.shape)
    blocks, wide = block_table * readable[..., 0], torch.promote_types(q.dtype, torch.float32)
    # Unused slots may hold anything, NaN included.
    k, v = (
        cache[blocks].where(readable[..., None, None], 0).flatten(1, 2).transpose(1, 2).to(wide)
        for cache in (k_cache, v_cache)
    )
    visible = readable.flatten(1)[:, None, None]
    scores = (by_group(q, k) @ k.mT * scale_of(q, scale)).where(visible, -torch.inf)
    return (scores.softmax(-1).where(visible, 0) @ v).flatten(1, 2).to(q.dtype)
