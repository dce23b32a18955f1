from opforge import LaunchOnly, Overwritten, Tensor, float32, normal, operator, require


@operator(dtypes=[float32])
def step(weight: Overwritten[Tensor], change: Tensor, count: LaunchOnly[int]) -> None:
    """weight -= change / count."""
    require(weight.shape == change.shape, "weight and change must have one shape")


@step.samples
def samples():
    yield {"weight": normal(4, 6), "change": normal(4, 6), "count": 3}
