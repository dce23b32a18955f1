from collections.abc import Iterator
from typing import Annotated, Any

from opforge import Tensor, constant, int64, normal, operator, require

from ..cache_contract import check_caches
from ..dtypes import DTYPES


@operator(dtypes=DTYPES, autocast="none")
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    starts: Annotated[Tensor, int64],
    slot: Annotated[Tensor, int64],
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Attention of q [R, H, D], T tokens of each of B sequences in turn, over caches [B, G, S, D].

    Token t of sequence b is at place p = slot [1] + t. It attends to the places from
    max(starts[b], p - window + 1) to p, both included, that the cache has. The others may hold
    anything, and a row with no place gives zeros. A score s is scale * q . k, and then
    soft_cap * tanh(s / soft_cap).
    """
    require(q.ndim == 3, "q must be [R, H, D]")
    check_caches(q.shape[0], k_cache, v_cache)
    batch, groups, _, size = k_cache.shape
    require(q.shape[2] == size, "q must be [R, H, D], where the caches are [B, G, S, D]")
    require(q.shape[1] % groups == 0, "the caches' heads G must divide the query's heads H")
    require(starts.shape == (batch,), "starts must be [B]")
    require(slot.shape == (1,), "slot must be [1]")
    require(window is None or window > 0, "window must be positive, or None")
    require(soft_cap is None or soft_cap > 0, "soft_cap must be positive, or None")
    return q.like()


def _case(
    starts: list[int], slot: int, heads: int, groups: int, capacity: int, size: int
) -> dict[str, Any]:
    rows = len(starts)
    return {
        "q": normal(rows, heads, size),
        "k_cache": normal(rows, groups, capacity, size),
        "v_cache": normal(rows, groups, capacity, size),
        "starts": constant(starts),
        "slot": constant([slot]),
        "scale": size**-0.5,
        "_gradients": [],
        "_label": f"at {slot} of {capacity}",
    }


@decode_attention.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case([0, 7], 21, 6, 2, 24, 64)
    yield _case([3], 1050, 4, 1, 1100, 32)
    yield _case([0, 35, 41], 40, 9, 1, 45, 128) | {"window": 19, "soft_cap": 2.0}
    yield _case([1], 17, 2, 1, 20, 256)
    yield _case([-2, 2], 9, 2, 2, 6, 21)
    yield _case([0, 4], 2, 4, 2, 8, 16) | {"q": normal(14, 4, 16), "window": 5}
    yield _case([], 0, 2, 1, 3, 8)


@decode_attention.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    heads, groups = (9, 3) if device == "cpu" else (32, 8)
    yield _case([0], 127, heads, groups, 256, 64)
    yield _case([0] * 8, 127, heads, groups, 256, 64)
    yield _case([0], 8191, heads, groups, 8192, 64)
    yield _case([0], 8191, heads, groups, 8192, 128)
