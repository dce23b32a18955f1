import random
from collections.abc import Iterator
from typing import Annotated, Any

from opforge import FLOATS, INTEGERS, Tensor, constant, normal, operator, require


@operator(dtypes=FLOATS, autocast="none")
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Annotated[Tensor, INTEGERS],
    seq_lens: Annotated[Tensor, INTEGERS],
    scale: float | None = None,
) -> Tensor:
    """Attention of one new token q [B, H, D] over caches [blocks, block_size, kv_heads, D].

    Sequence b is the first seq_lens[b] tokens of the blocks block_table[b]; what follows them is
    ignored, and an empty one gives zeros. The scale is 1 / sqrt(D) unless given.
    """
    require(q.ndim == 3, "q must be [B, H, D]")
    require(k_cache.ndim == 4, "k_cache must be [blocks, block_size, kv_heads, D]")
    require(v_cache.shape == k_cache.shape, "v_cache must have the shape of k_cache")
    _, block_size, kv_heads, size = k_cache.shape
    require(size == q.shape[2], "the caches must have the D of q")
    require(
        (block_size >= 1) & (kv_heads >= 1) & (size >= 1),
        "block_size, kv_heads and D must be at least 1",
    )
    require(q.shape[1] % kv_heads == 0, "the heads of q must be a multiple of kv_heads")
    require(block_table.ndim == 2, "block_table must be [B, blocks for each sequence]")
    require(block_table.shape[0] == q.shape[0], "block_table must have a row for each sequence")
    require(seq_lens.shape == q.shape[:1], "seq_lens must be [B]")
    require(block_table.shape[1] * block_size <= 2**30, "a sequence has at most 2**30 tokens")
    return q.like()


def _case(lengths: list[int], heads: int, kv_heads: int, size: int, block: int) -> dict[str, Any]:
    counts = [-(-length // block) for length in lengths]
    free = random.Random(0).sample(range(sum(counts)), sum(counts))
    table = [[free.pop() if i < count else -1 for i in range(max(counts))] for count in counts]
    cache = normal(sum(counts), block, kv_heads, size)
    return {
        "q": normal(len(lengths), heads, size),
        "k_cache": cache,
        "v_cache": cache,
        "block_table": constant(table),
        "seq_lens": constant(lengths),
        "_gradients": [],
    }


@paged_attention.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case([70, 0, 1], 3, 1, 32, 16)
    yield _case([270], 2, 2, 21, 7) | {"scale": 0.5}
    yield _case([0], 3, 1, 32, 16)


@paged_attention.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    batch, length = (4, 1024) if device == "cpu" else (32, 4096)
    yield _case([length] * batch, 32, 8, 128, 16)
    yield _case([length * batch], 32, 8, 128, 16)
