from opforge import Tensor, float32, operator, uniform


@operator(dtypes=[float32])
def checked_sqrt(x: Tensor) -> Tensor:
    """Has a kernel and nothing else."""
    return x.like()


@checked_sqrt.samples
def samples():
    yield {"x": uniform(50)}
