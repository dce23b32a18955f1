from opforge import FLOATS, Tensor, constant, normal, operator, require, uniform


@operator(dtypes=FLOATS, outputs=("out", "slope"), saved=["slope"], autocast="float32")
def weigh(x: Tensor, gain: float = 2.0) -> tuple[Tensor, Tensor]:
    """gain * x * x + 1."""
    require(x.ndim == 1, "x must be a vector")
    return x.like(), x.like(x.shape, x.dtype)


@weigh.backward("x")
def gradient(ops, needs, grad, slope):
    return ops.weigh_backward(grad, slope) if "x" in needs else None


@weigh.samples
def samples():
    yield {"x": normal(19, mean=1, std=2), "_label": "ragged", "_gradients": ["x"]}
    yield {"x": constant([1.0, -2.0]), "gain": 0.5}


@weigh.benchmarks
def benchmarks(device):
    yield {"x": uniform(64, low=-1, high=1)}
