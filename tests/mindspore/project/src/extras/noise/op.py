from opforge import Seed, Tensor, float32, operator


@operator(dtypes=[float32])
def noise(x: Tensor, seed: Seed = None) -> Tensor:
    return x.like()
