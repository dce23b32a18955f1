from opforge import FLOATS, Tensor, normal, operator


@operator(dtypes=FLOATS, outputs=("out", "total"), saved=["total"], autocast="lower")
def softmax(x: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax over the last axis, which keeps its normaliser for the backward pass."""
    return x.like(), x.like((*x.shape[:-1], 1))


@softmax.backward("x")
def gradient(grad, x, total):
    out = x.exp() / total
    return out * (grad - (grad * out).sum(-1, keepdim=True))


@softmax.samples
def samples():
    yield {"x": normal(3, 7)}
