from collections.abc import Iterator
from typing import Annotated, Any

from opforge import (
    DType,
    Tensor,
    bfloat16,
    derived,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    normal,
    operator,
    require,
    uniform,
)

from ..formats import CODES, VALUES


@operator(dtypes=[float32], autocast="none")
def scaled_matmul(
    a: Annotated[Tensor, CODES],
    b: Annotated[Tensor, CODES],
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Annotated[Tensor | None, VALUES] = None,
    dtype: DType = bfloat16,
    fast: bool = False,
) -> Tensor:
    """(a * a_scale) @ (b * b_scale).T + bias, in dtype, from what quantize gives.

    a is [..., K] and b is [N, K], both FP8 or both int8. A scale is [], or has its tensor's shape
    with a last size of 1. bias is [N], in dtype. fast lets FP8 tensor cores keep the whole sum in
    their own accumulators, which are narrower than float32.
    """
    require(a.ndim > 0 and b.ndim == 2, "a must be [..., K], and b [N, K]")
    require(a.shape[-1] == b.shape[1], "a [..., K] and b [N, K] must agree on K")
    require((a.dtype == int8) == (b.dtype == int8), "a and b must be both FP8 or both int8")
    for name, codes, scale in (("a", a, a_scale), ("b", b, b_scale)):
        if scale.ndim:
            require(
                scale.shape == (*codes.shape[:-1], 1),
                f"{name}_scale must be [] or [..., 1], one for each row of {name}",
            )
    require(dtype in VALUES, "dtype must be float32, float16 or bfloat16")
    if bias is not None:
        require(bias.shape == b.shape[:1], "bias must be [N]")
        require(bias.dtype == dtype, "bias must have the output's dtype")
    return a.like((*a.shape[:-1], b.shape[0]), dtype)


# Hopper's FP8 tensor cores keep about 14 bits of a sum. The samples' products are about 1 in size,
# and larger when all their terms have one sign. The bits are cut off, so those errors add up.
scaled_matmul.tolerance("out", atol=2e-3, rtol=2**-10)


def _case(
    rows: tuple[int, ...], depth: int, columns: int, a: DType, b: DType, *parts: str, **options: Any
) -> dict[str, Any]:
    """A call whose product is about 1 in size. `parts` names the scales by row, and the bias."""
    unit = 1 / (30 * max(depth, 1) ** 0.25)

    def codes(*shape: int, dtype: DType) -> Any:
        return derived(lambda x: x.clamp(-127, 127), normal(*shape, std=30), dtype=dtype)

    def scale(name: str, *shape: int) -> Any:
        return uniform(*((*shape, 1) if name in parts else ()), low=unit / 2, high=unit * 2)

    bias = normal(columns, dtype=options.get("dtype", bfloat16)) if "bias" in parts else None
    return {
        "a": codes(*rows, depth, dtype=a),
        "b": codes(columns, depth, dtype=b),
        "a_scale": scale("a_scale", *rows),
        "b_scale": scale("b_scale", columns),
        "bias": bias,
        **options,
        "_label": " ".join([f"{a} {b} N={columns} K={depth}", *parts]),
    }


@scaled_matmul.samples
def samples() -> Iterator[dict[str, Any]]:
    e4m3, e5m2 = float8_e4m3fn, float8_e5m2
    yield _case((24,), 64, 32, e4m3, e4m3, "bias", fast=True)
    yield _case((5,), 7, 3, e5m2, e4m3, "bias", dtype=float32)
    yield _case((2, 9), 144, 40, e4m3, e4m3, "a_scale", "b_scale", "bias")
    yield _case((), 33, 16, e4m3, e5m2, "b_scale", dtype=float16)
    yield _case((2, 7), 48, 16, e5m2, e4m3, dtype=float32)
    yield _case((3,), 16, 16, e5m2, e5m2)
    yield _case((2, 9), 144, 40, int8, int8, "a_scale", "b_scale", "bias")
    yield _case((33,), 7, 5, int8, int8, dtype=float32)
    yield _case((3,), 0, 8, e4m3, e4m3, "bias")
    yield _case((0,), 16, 16, int8, int8)


@scaled_matmul.benchmarks
def benchmarks(device: str) -> Iterator[dict[str, Any]]:
    rows, depth, columns = (256, 512, 1792) if device == "cpu" else (8192, 4096, 14336)
    yield _case((rows,), depth, columns, float8_e4m3fn, float8_e4m3fn, fast=True)
    yield _case((rows,), depth, columns, int8, int8, "a_scale", "b_scale")
