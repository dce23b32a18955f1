import torch


def decode_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    starts: torch.Tensor,
    slot: torch.Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> torch.Tensor:
    batch, groups, capacity, size = k_cache.shape
    rows, tokens = q.shape[0], q.shape[0] // max(batch, 1)
    slot = (slot + torch.arange(tokens, device=q.device)).repeat(batch)[:, None]
    k_cache, v_cache, starts = (x.repeat_interleave(tokens, 0) for x in (k_cache, v_cache, starts))
    places = torch.arange(capacity, device=q.device)
    live = (places >= starts[:, None]) & (places <= slot)
    if window is not None:
        live = live & (slot - places < window)
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (cache.where(live[:, None, :, None], 0).to(wide) for cache in (k_cache, v_cache))

    scores = q.reshape(rows, groups, q.shape[1] // groups, size).to(wide) @ k.mT * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    live = live[:, None, None]
    weights = scores.where(live, -torch.inf).softmax(-1).where(live, 0)
    weights = weights.to(q.dtype).to(wide)  # Rounded, as in a model's eager attention.
    return (weights @ v).reshape(q.shape).to(q.dtype)
