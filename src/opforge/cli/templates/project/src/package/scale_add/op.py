from opforge import FLOATS, Tensor, normal, operator, require


@operator(dtypes=FLOATS)
def scale_add(x: Tensor, y: Tensor, alpha: float = 1.0) -> Tensor:
    """alpha * x + y, for two tensors of one shape."""
    require(x.shape == y.shape, "x and y must have the same shape")
    return x.like()


@scale_add.backward("x", "y")
def gradients(grad, alpha):
    return grad * alpha, grad


@scale_add.samples
def samples():
    for shape in [(), (0,), (7,), (33, 127), (2, 3, 20001)]:
        yield {"x": normal(*shape), "y": normal(*shape), "alpha": 0.75}


@scale_add.benchmarks
def benchmarks(device):
    yield {"x": normal(1024, 4096), "y": normal(1024, 4096), "alpha": 0.75}
