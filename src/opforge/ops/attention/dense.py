"""What the contracts of attention and its backward operator share."""

from collections.abc import Iterator
from typing import Any

from opforge import Tensor, float32, float64, normal, require


def check(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gives the logsumexp that the forward pass saves."""
    require((q.ndim == 4) & (k.ndim == 4), "q must be [B, H, S, D] and k [B, kv_heads, keys, D]")
    require(v.shape == k.shape, "v must have the shape of k")
    require((k.shape[0] == q.shape[0]) & (k.shape[3] == q.shape[3]), "k must have the B and D of q")
    require((k.shape[1] >= 1) & (k.shape[3] >= 1), "kv_heads and D must be at least 1")
    require(q.shape[1] % k.shape[1] == 0, "the heads of q must be a multiple of those of k")
    return q.like(q.shape[:3], float64 if q.dtype == float64 else float32)


def case(
    batch: int, heads: int, kv_heads: int, length: int, keys: int, size: int
) -> dict[str, Any]:
    cached = normal(batch, kv_heads, keys, size)
    return {"q": normal(batch, heads, length, size), "k": cached, "v": cached}


def sample_cases() -> Iterator[dict[str, Any]]:
    yield case(2, 4, 2, 37, 37, 32) | {"causal": True, "scale": None}
    yield case(1, 3, 3, 5, 19, 7) | {"causal": False, "scale": 0.5}
    yield case(1, 2, 1, 9, 4, 16) | {"causal": True, "scale": -0.3}
    yield case(2, 2, 1, 1, 1, 8) | {"causal": True, "scale": None}
    yield case(0, 2, 2, 3, 3, 8) | {"causal": False, "scale": None}
    yield case(1, 2, 2, 3, 0, 8) | {"causal": False, "scale": None}
