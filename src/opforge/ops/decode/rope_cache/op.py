from collections.abc import Iterator
from typing import Annotated, Any

from opforge import (
    Overwritten,
    Tensor,
    constant,
    int64,
    integers,
    normal,
    operator,
    require,
    uniform,
)

from ..cache_contract import check_caches
from ..dtypes import DTYPES


@operator(dtypes=DTYPES, outputs=("q",), autocast="none")
def rope_cache(
    qkv: Tensor,
    k_cache: Overwritten[Tensor],
    v_cache: Overwritten[Tensor],
    slot: Annotated[Tensor, int64],
    positions: Annotated[Tensor, int64],
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_first: bool = True,
    interleaved: bool = False,
) -> Tensor:
    """Split qkv [R, (H + 2G) * D] into heads, rotate q and k, store k and v, and give q [R, H, D].

    The rows are T tokens of each of B sequences in turn. Token t's k and v go to place slot [1] + t
    of the caches [B, G, S, D], or nowhere if that is out of range.
    A norm weight [D] first applies rms_norm to each head. Then the first W <= D columns rotate, as
    in rope, by row positions[r] of the tables cos and sin [P, W], or by the nearest row there is.
    """
    require(qkv.ndim == 2, "qkv must be [R, (H + 2G) * D]")
    rows = qkv.shape[0]
    check_caches(rows, k_cache, v_cache)
    _, groups, _, size = k_cache.shape
    require(
        (qkv.shape[1] % size == 0) & (qkv.shape[1] >= 2 * groups * size),
        "qkv must be [R, (H + 2G) * D], where the caches are [B, G, S, D]",
    )
    require(slot.shape == (1,), "slot must be [1]")
    require(positions.shape == (rows,), "positions must be [R]")
    require((cos is None) == (sin is None), "give both cos and sin, or neither")
    if cos is not None and sin is not None:
        require(cos.ndim == 2, "cos must be [P, W]")
        require(cos.shape[0] > 0, "cos must have a row")
        require((cos.shape[1] <= size) & (cos.shape[1] % 2 == 0), "W must be even, and at most D")
        require(sin.shape == cos.shape, "sin must have the shape of cos")
    for weight in (q_norm_weight, k_norm_weight):
        if weight is not None:
            require(weight.shape == (size,), "a norm's weight must be [D]")
    return qkv.like((rows, qkv.shape[1] // size - 2 * groups, size))


def _case(
    rows: int, heads: int, groups: int, size: int, width: int | None, norm: bool = False
) -> dict[str, Any]:
    call = {
        "qkv": normal(rows, (heads + 2 * groups) * size),
        "k_cache": uniform(rows, groups, 5, size, low=1, high=2),
        "v_cache": uniform(rows, groups, 5, size, low=1, high=2),
        "slot": constant([3]),
        "positions": integers(rows, high=9),
    }
    if width is not None:
        call |= {"cos": uniform(9, width, low=-1), "sin": uniform(9, width, low=-1)}
    if norm:
        call |= {"q_norm_weight": normal(size), "k_norm_weight": normal(size)}
    return call


@rope_cache.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case(2, 4, 2, 64, 64)
    yield _case(1, 2, 1, 256, 256, norm=True) | {"offset": 1.0, "round_first": False}
    yield _case(3, 3, 1, 37, 10, norm=True) | {"interleaved": True, "eps": 0.5}
    yield _case(2, 1, 1, 80, 32) | {"slot": constant([5]), "positions": constant([-1, 9])}
    yield _case(1, 2, 2, 7, None) | {"slot": constant([0])}
    for slot in (-1, 3):  # Three tokens of each sequence, of which one is out of range.
        tokens = {"qkv": normal(6, 96), "positions": integers(6, high=9), "slot": constant([slot])}
        yield _case(2, 2, 2, 16, 16) | tokens
    yield _case(0, 2, 1, 8, 8)


@rope_cache.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield _case(1, 32, 8, 64, 64)
    yield _case(8, 32, 8, 128, 128, norm=True)
