from opforge import Tensor, bfloat16, normal, operator, require


@operator(dtypes=[bfloat16])
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [m, k] times the transpose of weight [n, k]."""
    require(x.ndim == weight.ndim == 2, "x and weight must be matrices")
    require(x.shape[1] == weight.shape[1], "x and weight must have as many columns")
    return Tensor((x.shape[0], weight.shape[0]), x.dtype)


@linear.samples
def samples():
    for m, n, k in [(256, 256, 128), (130, 72, 200), (5, 7, 3), (0, 8, 8), (3, 8, 0)]:
        yield {"x": normal(m, k), "weight": normal(n, k)}


@linear.benchmarks
def benchmarks(device):
    yield {"x": normal(4096, 4096), "weight": normal(4096, 4096)}
