from collections.abc import Iterator
from typing import Annotated, Any

from opforge import DType, Tensor, bfloat16, float16, float32, normal, operator, require

Factors = Annotated[list[Tensor], float32, float16, bfloat16]


@operator(dtypes=[float16, bfloat16], outputs=("low", "stacked_a", "stacked_b"), autocast="none")
def lora_down(
    x: Tensor, a: Factors, b: Factors, scale: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The first half of LoRA adapters that read one input: low = scale * x @ stacked_a.T.

    x is [tokens, width], each of a is [rank, width], and each of b is [any, rank]. stacked_a and
    stacked_b hold their rows in the dtype of x, for the products that follow.
    """
    require(x.ndim == 2, "x must be [tokens, width]")
    require(len(a) > 0 and a[0].ndim == 2, "a must have matrices of [rank, width]")
    (tokens, width), rank = x.shape, a[0].shape[0]
    require(all(each.shape == (rank, width) for each in a), "each of a must be [rank, width]")
    require(all(each.shape[1:] == (rank,) for each in b), "each of b must be [any, rank]")
    for each in (*a, *b):
        require(each.dtype in (float32, x.dtype), "a and b must be float32, or as x is")
    ranks, heights = len(a) * rank, sum(each.shape[0] for each in b)
    return x.like((tokens, ranks)), x.like((ranks, width)), x.like((heights, rank))


def _case(
    tokens: int, width: int, rank: int, heights: tuple[int, ...], dtype: DType | None = float32
) -> dict[str, Any]:
    std = max(width, 1) ** -0.5
    return {
        "x": normal(tokens, width),
        "a": [normal(rank, width, std=std, dtype=dtype) for _ in heights],
        "b": [normal(height, rank, dtype=dtype) for height in heights],
        "scale": 1.5,
    }


@lora_down.samples
def samples() -> Iterator[dict[str, Any]]:
    yield _case(70, 584, 16, (40, 3, 0))
    yield _case(1, 8, 8, (5,), None)
    yield _case(33, 1096, 56, (300, 7))
    yield _case(0, 16, 8, (4,))
    yield _case(5, 7, 3, (2,))


@lora_down.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    yield _case(256 if device == "cpu" else 8192, 2048, 16, (2048, 512, 512))
