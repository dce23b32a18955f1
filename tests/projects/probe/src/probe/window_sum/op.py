from opforge import Tensor, float32, normal, operator, require


@operator(dtypes=[float32])
def window_sum(x: Tensor, width: int) -> Tensor:
    """The sum of each run of `width` elements."""
    require(x.ndim == 1, "x must be a vector")
    require(width >= 1, "width must be positive")
    return x.like([x.shape[0] - width + 1])


@window_sum.samples
def samples():
    yield {"x": normal(30), "width": 4}
    yield {"x": normal(30), "width": 13}
