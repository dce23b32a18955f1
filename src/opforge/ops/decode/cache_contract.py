"""What the contracts of rope_cache and decode_attention share."""

from opforge import Tensor, require


def check_caches(rows: int, k_cache: Tensor, v_cache: Tensor) -> None:
    require(k_cache.ndim == 4, "k_cache must be [B, G, S, D]")
    require(v_cache.shape == k_cache.shape, "v_cache must have the shape of k_cache")
    batch, groups, capacity, size = k_cache.shape
    require((groups > 0) & (capacity > 0) & (size > 0), "the caches' G, S and D must be positive")
    require(
        rows == 0 if batch == 0 else rows % batch == 0,
        "the rows R must be a multiple of the caches' B",
    )
