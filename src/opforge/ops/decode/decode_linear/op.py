from collections.abc import Iterator
from typing import Annotated, Any

from opforge import DType, Tensor, bfloat16, float16, float32, int8, operator, require

from ..dtypes import DTYPES
from ..linear_contract import Weight, case, check


@operator(dtypes=DTYPES, autocast="none")
def decode_linear(
    x: Tensor,
    weight: Weight,
    weight2: Weight | None = None,
    weight3: Weight | None = None,
    bias: Tensor | None = None,
    scales: Annotated[Tensor, float32] | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_first: bool = True,
    out_dtype: DType | None = None,
) -> Tensor:
    """The products of a few rows x [R, K] with up to three weights [N, K], side by side.

    bias [sum of N] and residual [R, sum of N] are added. int8 weights stand for themselves times
    scales [sum of N]. With a norm_weight, x is first rms_norm(x, norm_weight, eps, offset,
    round_first). out_dtype is x's, the default, or float32.
    """
    weights = [each for each in (weight, weight2, weight3) if each is not None]
    total = check(x, weights, bias, scales, norm_weight)
    shape = (x.shape[0], total)
    if residual is not None:
        require(residual.shape == shape, "residual must have the result's shape, [R, sum of N]")
    require(out_dtype in (None, x.dtype, float32), "out_dtype must be x's dtype or float32")
    return x.like(shape, out_dtype)


def _case(kind: DType, rows: int, width: int, *heights: int, **options: bool) -> dict[str, Any]:
    names = ("weight", "weight2", "weight3")
    return case(kind, rows, width, dict(zip(names, heights, strict=False)), **options)


@decode_linear.samples
def samples() -> Iterator[dict[str, Any]]:
    gemma = {"offset": 1.0, "round_first": False, "eps": 0.5}
    yield _case(bfloat16, 1, 576, 24, 8, 9, norm=True, bias=True)
    yield _case(float16, 3, 2112, 19, residual=True)
    yield _case(float32, 2, 160, 7, 3, norm=True) | gemma
    yield _case(bfloat16, 2, 37, 5, norm=True) | gemma | {"out_dtype": float32}
    yield _case(int8, 9, 128, 17, 5, norm=True, bias=True, residual=True)
    yield _case(int8, 1, 2112, 18) | {"out_dtype": float32}
    yield _case(int8, 5, 21, 3, 0, 4)
    yield _case(int8, 0, 8, 3)
    yield _case(float32, 2, 0, 3, bias=True)


@decode_linear.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    """SmolLM2-135M's products on the CPU, and Llama-3.2-1B's elsewhere."""
    width, keys, inner, classes = (
        (576, 192, 1536, 49152) if device == "cpu" else (2048, 512, 8192, 128256)
    )
    for kind, rows in ((bfloat16, 1), (bfloat16, 8), (int8, 1)):
        yield _case(kind, rows, width, width, keys, keys, norm=True)
        yield _case(kind, rows, inner, width, residual=True)
        yield _case(kind, rows, width, classes, norm=True) | {"out_dtype": float32}
