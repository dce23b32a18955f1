from opforge import Tensor, float32, int64, normal, operator, require


@operator(dtypes=[float32], outputs=("result", "count"))
def reduce_rows(
    x: Tensor,
    bias: Tensor | None = None,
    mode: str = "sum",
    *,
    negate: bool = False,
    limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's sum or mean, plus bias, at most limit; and how many elements were read."""
    require(x.ndim == 2, "x must be [rows, columns]")
    require(bias is None or bias.shape == x.shape[:1], "bias must be [rows]")
    require(mode in ("sum", "mean", "moyenne pondérée"), "mode must be sum or mean")
    return x.like(x.shape[:1]), x.like((), int64)


@reduce_rows.samples
def samples():
    yield {"x": normal(3, 5)}
    yield {"x": normal(4, 9), "bias": normal(4), "mode": "mean", "negate": True, "limit": 0.25}
