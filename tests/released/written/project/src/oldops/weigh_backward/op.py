from opforge import FLOATS, Tensor, normal, operator


@operator(dtypes=FLOATS)
def weigh_backward(dy: Tensor, slope: Tensor) -> Tensor:
    return dy.like()


@weigh_backward.samples
def samples():
    yield {"dy": normal(5), "slope": normal(5)}
