from opforge import Tensor, at_most, float32, normal, operator, require


@operator(dtypes=[float32], bounded=["out"])
def positives(x: Tensor) -> Tensor:
    """The elements above zero."""
    require(x.ndim == 1, "x must be a vector")
    return x.like([at_most(x.shape[0])])


@positives.samples
def samples():
    yield {"x": normal(41)}
    yield {"x": normal(0)}
